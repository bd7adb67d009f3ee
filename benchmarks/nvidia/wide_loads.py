"""Gives MLX's kernels wide loads.

Apple's compiler may join a lane's neighbouring loads. NVIDIA's must be told that it can.
"""

import re

_ALIGNED = """template <typename T, int N>
struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Aligned { T at[N]; };
"""


# A thread's share of a tile, up to 16 bytes.
_WIDEST_READ = (
    "(BROWS * BCOLS / tgp_size > 16 / sizeof(T) ? 16 / sizeof(T) : BROWS * BCOLS / tgp_size)"
)


def _replaced(text: str, old: str, new: str) -> str:
    if old not in text:
        raise LookupError(f"MLX no longer has {old!r}")
    return text.replace(old, new)


def _loaded(pointer: str, count: str, element: str = "T") -> str:
    """Returns an array that holds what the pointer points to."""
    kind = f"Aligned<{element}, {count}>"
    return f"{kind}(*(const device {kind}*)({pointer})).at"


def _stored(pointer: str, count: str) -> str:
    return f"*(threadgroup Aligned<T, {count}>*)({pointer})"


def in_steel(source: str) -> str:
    return _replaced(source, "short alignment = 1,", f"short alignment = {_WIDEST_READ},")


def in_gemv(source: str) -> str:
    old = "dst[tn] = static_cast<U>(src[src_offset + tn]);"
    new = f"dst[tn] = static_cast<U>({_loaded('src + src_offset', 'TN')}[tn]);"
    return _ALIGNED + _replaced(source, old, new)


def in_conv(source: str) -> str:
    for target, line in ("is * dst_ld", "src[i]"), ("i * dst_ld", "src + i * src_ld"):
        old = "src[i][j]" if line == "src[i]" else "src[i * src_ld + j]"
        wide = f"if (j == 0) {_stored(f'dst + {target}', 'vec_size')} = "
        wide += f"*(const device Aligned<T, vec_size>*)({line})"
        source = _replaced(source, f"dst[{target} + j] = {old}", wide)
    return _ALIGNED + source


def in_softmax(source: str) -> str:
    for old, first in ("in[i]", "in"), ("in[offset + i]", "in + offset"):
        source = _replaced(source, f"= AccT({old});", f"= AccT({_loaded(first, 'N_READS')}[i]);")
    again = f"= T(softmax_exp({_loaded('in + offset', 'N_READS')}[i] - "
    source = _replaced(source, "= T(softmax_exp(in[offset + i] - ", again)
    stores = r"for \(int i = 0; i < N_READS; i\+\+\) \{\s+out\[(offset \+ )?i\] =(.*?;)\s+\}"
    wide = (
        r"Aligned<T, N_READS> all; for (int i = 0; i < N_READS; i++) { all.at[i] =\2 }"
        r" *(device Aligned<T, N_READS>*)(out + \g<1>0) = all;"
    )
    return _ALIGNED + re.sub(stores, wide, source)


def in_attention(source: str) -> str:
    source = source.replace("src[i * src_ld + j]", f"{_loaded('src + i * src_ld', 'vec_size')}[j]")
    lines = r"\b(keys|values|kp|vp|partials)(?=\[[ij]\])"
    return _ALIGNED + re.sub(lines, lambda found: _loaded(found[1], "D / 32"), source)


def in_qmv(source: str) -> str:
    inputs, codes = _loaded("x", "values_per_thread"), _loaded("wl", "8", "uint8_t")
    source = _replaced(source, "bits>(x, x_thread)", f"bits>({inputs}, x_thread)")
    return _ALIGNED + _replaced(source, "bits>(wl, x_thread", f"bits>({codes}, x_thread")
