"""Packing and unpacking, held to each format's own library."""

import math

import numpy
import pytest
import torch
from quantized_support import affine, each_format, packed
from support import assert_matches, each_dtype, exact, fence, fenced

import mps_ops
from mps_ops import functional as ops
from mps_ops.nn import QuantizedEmbedding, QuantizedLinear

each_device = pytest.mark.parametrize("device", ["cpu", "mps"])


def from_mlx(array, dtype=None):
    import mlx.core as mx

    if dtype is None:
        return torch.from_numpy(numpy.array(array)).view(torch.int32)
    return torch.from_numpy(numpy.array(array.astype(mx.float32))).to(dtype)


def awkward(dtype):
    weight = torch.randn(12, 384)
    weight[0], weight[1], weight[2, ::2] = 0, 0.75, 0
    weight[3], weight[4], weight[5] = weight[3].abs() + 1, weight[4] * 1e-9, weight[5].sign()
    return weight.to(dtype)


@each_dtype
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 64), (8, 128)])
def test_affine_is_mlxs_bit_for_bit(bits, group_size, dtype):
    import mlx.core as mx

    weight = awkward(dtype)
    element = getattr(mx, str(dtype).removeprefix("torch."))
    with mx.stream(mx.cpu):
        theirs = mx.quantize(mx.array(weight.float().numpy()).astype(element), group_size, bits)
        wide = (part.astype(mx.float32) for part in theirs[1:])
        dense = from_mlx(mx.dequantize(theirs[0], *wide, group_size, bits), dtype)
    expected = [from_mlx(theirs[0]), *(from_mlx(part, dtype) for part in theirs[1:])]
    for given in weight, fence(weight), fence(weight, order=(1, 0)):
        ours = ops.quantize(given, bits, group_size)
        torch.testing.assert_close([part.cpu() for part in ours], expected, rtol=0, atol=0)
        # In float32 a fused multiply-add rounds once where MLX's CPU rounds twice.
        slack = 2**-22 * (dtype == torch.float32 and given.is_mps)
        unpacked = ops.dequantize(*ours, bits, group_size).cpu()
        torch.testing.assert_close(unpacked, dense, rtol=0, atol=2 * slack)


@each_device
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_group_that_is_not_finite_stays_so(bad, device):
    weight = torch.randn(2, 128)
    weight[1, 70] = bad
    spoilt = ops.dequantize(*ops.quantize(weight.to(device))).cpu().isnan()
    assert spoilt[1, 64:].all()
    assert spoilt.sum() == 64


@each_device
def test_a_batch_of_weights(device):
    weights = torch.randn(3, 2, 5, 64).to(device).transpose(0, 2)
    parts = ops.quantize(weights, bits=8)
    assert parts[0].shape == (5, 2, 3, 16)
    torch.testing.assert_close(ops.dequantize(*parts, bits=8), weights, rtol=0, atol=0.03)


@pytest.mark.parametrize("weight", [torch.ones(64), torch.ones(2, 96), torch.ones(2, 64).int()])
def test_what_cannot_be_quantized(weight):
    with pytest.raises(RuntimeError, match=rf"groups of 64, but got {weight.dtype} of shape \("):
        ops.quantize(weight.to("mps"))


@each_format
def test_an_embedding_unpacks_its_rows(format):
    weight, dense = packed(format, 11, 3 * format.row_multiple, scale=1)
    indices = torch.randint(11, (4, 3))
    options = weight.bits, weight.group_size, weight.mode, *weight[3:5], "float32"
    rows = torch.ops.mps_ops.quantized_embedding(indices.to("mps").T, *weight[:3], *options)
    assert_matches(rows, dense[indices.T])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_an_index_outside_the_weight_gives_nan(dtype):
    weight, dense = packed(affine(), 5, 64, scale=1)
    indices = torch.tensor([4, 5, -1, torch.iinfo(dtype).max, 0], dtype=dtype, device="mps")
    expected = dense[[4, 0, 0, 0, 0]].index_fill(0, torch.tensor([1, 2, 3]), math.nan)
    assert_matches(torch.ops.mps_ops.quantized_embedding(indices, *weight[:3]), expected)


def gguf_bytes(name, rows, columns):
    """Returns random blocks, since the library cannot write the K types. The factors are finite."""
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (rows, columns // weights, size), dtype=torch.uint8)
    for start in {"Q4_K": (0, 2), "Q6_K": (208,)}.get(name, (0,)):
        factors = torch.randn(*blocks.shape[:2], 1) * (2e-5 if "K" in name else 1e-3)
        blocks[..., start : start + 2] = factors.half().view(torch.uint8)
    data = blocks.flatten(1).numpy()
    return data, torch.from_numpy(gguf.dequantize(data, kind))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_gguf_is_read_without_loss(name):
    data, dense = gguf_bytes(name, 7, 512)
    layer = QuantizedLinear.from_gguf(data, name, torch.ones(7))
    assert sum(part.nbytes for part in layer.buffers()) <= data.nbytes * 148 / 144
    assert torch.equal(layer.dequantize(), dense)
    assert torch.equal(layer.to("mps").dequantize().cpu(), dense)
    assert torch.equal(layer.bfloat16().float().dequantize().cpu(), dense)
    x = fenced(1, 512, margin=8)
    assert_matches(layer(x), exact(x) @ dense.double().T + 1)
    embedding = QuantizedEmbedding.from_gguf(data, name, torch.half).to("mps")
    assert torch.equal(embedding(torch.tensor([6, 0], device="mps")).cpu(), dense[[6, 0]].half())


def test_gguf_that_we_cannot_read():
    with pytest.raises(ValueError, match="Q8_0, Q4_0, Q4_K, Q6_K, and not 'Q5_K'"):
        QuantizedLinear.from_gguf(torch.zeros(2, 176, dtype=torch.uint8), "Q5_K")
    with pytest.raises(ValueError, match=r"blocks of 18 bytes, .* \(2, 20\)"):
        QuantizedLinear.from_gguf(torch.zeros(2, 20, dtype=torch.uint8), "Q4_0")


def bitsandbytes_state(weight, **options):
    from bitsandbytes import functional

    data, state = functional.quantize_4bit(weight, **{"quant_type": "nf4", **options})
    entries = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    return {"weight": data, **entries}, functional.dequantize_4bit(data, state)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(7, 96), (140, 128)], ids=["across rows", "two blocks"])
def test_nf4_is_read_without_loss(shape, nested):
    state, dense = bitsandbytes_state(torch.randn(shape) / 10, compress_statistics=nested)
    layer = QuantizedLinear.from_bitsandbytes(state)
    assert layer.scales.nbytes == state["weight.absmax"].nbytes
    assert torch.equal(layer.dequantize(), dense)
    torch.testing.assert_close(layer.to("mps").dequantize().cpu(), dense, rtol=2**-22, atol=0)
    x = fenced(1, shape[1], margin=8)
    assert_matches(layer(x), exact(x) @ dense.double().T)


def test_nf4_with_ragged_rows_is_dense(caplog):
    state, _ = bitsandbytes_state(torch.full((3, 50), 0.5))
    layer = QuantizedLinear.from_bitsandbytes(state).to("mps")
    assert layer(torch.ones(1, 50, device="mps")).tolist() == [[25.0] * 3]
    assert "(3, 50) stays dense" in caplog.text


def test_nf4_that_is_damaged():
    state, _ = bitsandbytes_state(torch.randn(4, 64))
    with pytest.raises(ValueError, match=r"100 bytes .* shape \(4, 64\)"):
        QuantizedLinear.from_bitsandbytes(state | {"weight": state["weight"][:100]})
    with pytest.raises(RuntimeError, match=r"scales to be .* \(4,\), but .* \(3,\)"):
        QuantizedLinear.from_bitsandbytes(state | {"weight.absmax": state["weight.absmax"][:3]})
    with pytest.raises(ValueError, match="bitsandbytes__nf4"):
        QuantizedLinear.from_bitsandbytes({"weight": torch.ones(4, 64)})


def test_packing_is_one_launch_each_way():
    with mps_ops.trace(stock=True) as trace:
        ops.dequantize(*ops.quantize(torch.empty(8, 64, device="mps")))
    assert [launch.op for launch in trace.launches] == ["quantize", "dequantize"]
    assert not trace.stock
