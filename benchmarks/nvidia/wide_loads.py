"""Gives MLX's kernels wide loads.

Apple's compiler may join a lane's neighbouring loads. NVIDIA's must be told that it can.
"""

import re

from benchmarks.nvidia.contenders import replaced

_ALIGNED = """template <typename T, int N>
struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Aligned { T at[N]; };
"""


def _loaded(pointer: str, count: str, element: str = "T") -> str:
    """Returns an array that holds what the pointer points to."""
    kind = f"Aligned<{element}, {count}>"
    return f"{kind}(*(const device {kind}*)({pointer})).at"


def in_attention(source: str) -> str:
    source = source.replace("src[i * src_ld + j]", f"{_loaded('src + i * src_ld', 'vec_size')}[j]")
    lines = r"\b(keys|values|kp|vp|partials)(?=\[[ij]\])"
    return _ALIGNED + re.sub(lines, lambda found: _loaded(found[1], "D / 32"), source)


def in_qmv(source: str) -> str:
    inputs, codes = _loaded("x", "values_per_thread"), _loaded("wl", "8", "uint8_t")
    source = replaced(source, "bits>(x, x_thread)", f"bits>({inputs}, x_thread)")
    return _ALIGNED + replaced(source, "bits>(wl, x_thread", f"bits>({codes}, x_thread")
