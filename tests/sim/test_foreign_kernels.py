"""Metal that we did not write, and that is known to work on Macs, must work here unedited."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, each_dtype, exact, fenced, needs_simulator, run_peer, weights

from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.reference import convolve_exactly
from mps_ops.families.conv.shapes import parse_conv
from tools import mlx_conv, mlx_gemm, mlx_softmax, peers

pytestmark = pytest.mark.filterwarnings("ignore:.*needs Metal 4.0:SyntaxWarning")


def dispatch(kernel, buffers, groups, group_size):
    threads = [count * size for count, size in zip(groups, group_size, strict=True)]
    kernel(*buffers, threads=threads, group_size=list(group_size))


def run_tinygrad(function, *inputs):
    """Returns the result and the Metal text."""
    tinygrad = pytest.importorskip("tinygrad", reason="it needs Python 3.11")
    dtype = getattr(tinygrad.dtypes, str(inputs[0].dtype)[6:])
    placeholders = [tinygrad.Tensor.empty(*x.shape, dtype=dtype, device="NULL") for x in inputs]
    memory = {each.uop.buffer: x for each, x in zip(placeholders, inputs, strict=True)}
    with tinygrad.Context(DEV="NULL"):
        result = function(*placeholders).contiguous()
        kernels = peers.tinygrad_kernels(result)
    for kernel in kernels:
        for buffer in kernel.buffers:
            blank_dtype = torch.float32 if buffer.dtype.itemsize == 4 else inputs[0].dtype
            blank = torch.full((buffer.size,), torch.nan, dtype=blank_dtype, device="mps")
            memory.setdefault(buffer, blank)
        compiled = getattr(torch.mps.compile_shader(kernel.source), kernel.name)
        dispatch(
            compiled, [memory[each] for each in kernel.buffers], kernel.groups, kernel.group_size
        )
    return memory[result.uop.buffer].view(result.shape), "".join(each.source for each in kernels)


@each_dtype
def test_tinygrads_matmul(dtype):
    x, w = fenced(64, 48, dtype=dtype, margin=0), weights(32, 48, dtype=dtype, margin=0)
    out, source = run_tinygrad(lambda x, w: x @ w.T, x, w)
    assert "simdgroup_multiply_accumulate" in source
    assert_matches(out, exact(x) @ exact(w).t())


def test_tinygrads_convolution():
    x, w = fenced(2, 4, 10, 12, margin=0), fenced(8, 4, 3, 3, scale=0.2, margin=0)
    out, _ = run_tinygrad(lambda x, w: x.conv2d(w, padding=1).relu(), x, w)
    assert_matches(out, F.conv2d(exact(x), exact(w), padding=1).relu())


def test_tinygrads_reductions():
    x = fenced(8, 1024, margin=0)
    out, source = run_tinygrad(lambda x: x.log_softmax(1), x)
    assert "threadgroup_barrier" in source
    assert_matches(out, exact(x).log_softmax(1))


STEEL_WITHOUT_FUNCTION_CONSTANTS = """
using Steel = mlx::steel::GEMMKernel<TYPE, TYPE, 32, 32, 16, 2, 2, false, true, false, false>;

kernel void steel(const device TYPE* a, const device TYPE* b, device TYPE* out,
                  const constant mlx::steel::GEMMParams* params,
                  uint lane [[thread_index_in_simdgroup]],
                  uint simd [[simdgroup_index_in_threadgroup]],
                  uint3 group [[threadgroup_position_in_grid]],
                  uint3 local [[thread_position_in_threadgroup]]) {
  threadgroup TYPE tile_a[Steel::tgp_mem_size_a];
  threadgroup TYPE tile_b[Steel::tgp_mem_size_b];
  Steel::run(a, b, out, params, tile_a, tile_b, lane, simd, group, local);
}
"""


def steel_operands(m, n, k, dtype=torch.float32):
    out = torch.full((m, n), torch.nan, dtype=dtype, device="mps")
    return fenced(m, k, dtype=dtype, margin=0), weights(n, k, dtype=dtype, margin=0), out


def test_mlxs_steel_gemm_through_compile_shader():
    x, w, out = steel_operands(45, 70, 37)
    gemm = mlx_gemm.steel(x, w, out, mlx_gemm.SteelTile(32, 32, 16, 2, 2))
    parameters = torch.frombuffer(bytearray(gemm.arguments[4]), dtype=torch.uint8).to("mps")
    wrapper = STEEL_WITHOUT_FUNCTION_CONSTANTS.replace("TYPE", "float")
    source = peers.with_mlx(*peers.includes("bf16.h", *peers.STEEL_HEADERS), wrapper)
    library = torch.mps.compile_shader(source)
    dispatch(library.steel, [x, w, out, parameters], gemm.groups, gemm.group_size)
    assert_matches(out, exact(x) @ exact(w).t())


@needs_simulator  # torch cannot set the function constants that MLX's own entry point has
@each_dtype
@pytest.mark.parametrize(("m", "n", "k"), [(64, 128, 32), (70, 67, 41)])
def test_mlxs_fused_steel_gemm(m, n, k, dtype):
    x, w, out = steel_operands(m, n, k, dtype)
    run_peer(mlx_gemm.steel(x, w, out, mlx_gemm.TILES[0]))
    assert_matches(out, exact(x) @ exact(w).t())


@needs_simulator
@pytest.mark.slow
def test_mlxs_split_k_and_gemv():
    x, w, out = steel_operands(19, 38, 141)
    run_peer(*mlx_gemm.split_k(x, w, out, mlx_gemm.SPLIT_K_TILES[1], 4))
    assert_matches(out, exact(x) @ exact(w).t())
    x, w, out = steel_operands(1, 38, 141)
    run_peer(mlx_gemm.gemv(x, w, out, mlx_gemm.GEMV_TILES[-1]))
    assert_matches(out, exact(x) @ exact(w).t())


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize("text", ["2x32x9x8,o40,k3,s2,p1", "1x3x12x11,o20,k5x3,p2x1"])
def test_mlxs_convolution(text):
    shape = parse_conv(text)
    x, w, out = (
        fenced(*shape.of(name), scale=0.2, margin=0, order=(0, 2, 3, 1))
        for name in ("input", "weight", "output")
    )
    run_peer(mlx_conv.implicit(shape, x, w, out, mlx_conv.TILES[0]))
    assert_matches(out, convolve_exactly(ConvPass.FORWARD, shape, exact(x), exact(w)))


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize("threads", [None, 1024])
def test_mlxs_softmax(threads):
    x, out = fenced(3, 150, margin=0), fenced(3, 150, margin=0)
    run_peer(mlx_softmax.softmax(x, out, threads))
    assert_matches(out, exact(x).softmax(-1))


INDUCTOR_GRAPHS = {
    "pointwise": lambda x, y: torch.where(x > 0, x.sin() * y, (x - y).exp().clamp(max=2)) / 3,
    "special functions": lambda x, y: F.gelu(x) + y.expm1() / 9 + x.abs().log1p() + x.erfc(),
    "integers": lambda x, y: ((x * 4).long() % 3 + (y * 4).int() // 2).to(x.dtype) / 4,
    "row sum": lambda x, y: (x * y).sum(-1) / 8,
    "column mean": lambda x, y: x.mean(0) + y.amax(0),
    "softmax": lambda x, y: (x + y).softmax(-1),
    "layer norm": lambda x, y: F.layer_norm(x + y, x.shape[-1:]),
    "argmax": lambda x, y: x.argmax(-1).to(x.dtype),
    "gather and scatter": lambda x, y: x.index_add(
        0, (y[:, 0] > 0).long(), y[(x[:, 0] > 0).long()]
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype", "columns"),
    [(name, torch.float32, 77) for name in INDUCTOR_GRAPHS]
    + [(name, torch.float32, 2500) for name in ("row sum", "softmax", "layer norm")]
    + [
        (name, dtype, 77)
        for name in ("pointwise", "softmax")
        for dtype in (torch.half, torch.bfloat16)
    ],
    ids=str,
)
def test_inductors_kernels(name, dtype, columns):
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    x, y = (fenced(13, columns, dtype=dtype, margin=0) for _ in range(2))
    out, code = run_and_get_code(torch.compile(INDUCTOR_GRAPHS[name], fullgraph=True), x, y)
    assert "kernel void" in "".join(code)
    assert_matches(out, INDUCTOR_GRAPHS[name](exact(x), exact(y)))


def test_inductor_reports_an_index_out_of_range():
    torch.compiler.reset()
    index = torch.tensor([1, 7], device="mps")
    with pytest.raises(RuntimeError, match="7 out of range"):
        torch.compile(lambda x: x[index] * 2)(fenced(3, margin=0)).cpu()
