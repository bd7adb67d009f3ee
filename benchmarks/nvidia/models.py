"""Whole models at full size, in float16 with random weights, compiled onto our kernels."""

import copy

import torch
from torch import Tensor

from benchmarks.nvidia import tables
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.frontend.backend import compile_graph
from mps_ops.sim.nvidia import CudaGroups
from mps_ops.tuning.models import MODELS, Example, error_of


@torch.no_grad()
def _results(example: Example, groups: CudaGroups) -> tuple[Tensor, Tensor, Tensor]:
    """Returns our result, ATen's, and ATen's in float32."""
    model, inputs = example
    precise = {
        name: value.float() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in inputs.items()
    }
    expected = copy.deepcopy(model).float()(**precise)[0]
    torch.compiler.reset()
    compiled = torch.compile(model, backend=compile_graph, fullgraph=True)
    with retargeted("cuda", groups):
        for groups.only_compiles in True, False:
            ours = compiled(**inputs)[0]
    return ours, model(**inputs)[0], expected


def models() -> tables.Table:
    """The norm of the error over that of the result, against stock in float32."""
    yield ["Model", "Our launches", "Our error", "Stock's, in float16"]
    torch.backends.cudnn.allow_tf32 = False
    for model in MODELS.values():
        groups = CudaGroups()
        ours, stock, expected = _results(model.example("cuda", torch.float16), groups)
        errors = error_of(ours, expected), error_of(stock, expected)
        yield [model.title, str(groups.launch_count), *(f"{error:.1e}" for error in errors)]
        assert errors[0] < 2 * errors[1], f"{model.title} is further off than stock"


if __name__ == "__main__":
    tables.main(__doc__, models)
