"""Writes what users may store, with whichever mps_ops is imported. Run it with the oldest torch.

python write_fixtures.py FOLDER
"""

import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import mps_ops
from mps_ops import functional as ops

# For each operator, the shapes of calls to tune.
TUNED = [
    ("linear", (40, 32), (48, 32)),
    ("linear", (1, 64), (32, 64)),
    ("matmul", (2, 24, 16), (2, 16, 40)),
    ("conv2d", (1, 8, 8, 8), (16, 8, 3, 3)),
    ("conv2d", (1, 16, 6, 6), (16, 16, 1, 1)),
]


def all_layers():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.ReLU()),
        nn.ConvTranspose2d(4, 4, 2),
        nn.Flatten(2),
        nn.Conv1d(4, 4, 2),
        nn.LayerNorm(8),
        nn.Linear(8, 8),
        nn.RMSNorm(8),
    )


class AllOperators(nn.Module):
    def forward(self, x, filters, weight):
        x = ops.group_norm(ops.conv2d(x, filters, activation="relu"), 2, activation="silu")
        x = ops.layer_norm(ops.conv_transpose2d(x, filters), [4])
        return ops.matmul(ops.rms_norm(ops.linear(x, weight, activation="gelu"), [4]), weight)


def write_models(folder):
    stock, x = all_layers(), torch.randn(2, 4, 4, 4)
    cases = {"expected": stock(x).detach(), "input": x}
    model = mps_ops.convert(stock, channels_last=True)
    twin = mps_ops.fuse(mps_ops.revert(pickle.loads(pickle.dumps(model))))
    for module in model, twin:  # a module that has run holds more
        module.to("mps")(x.to("mps"))
        module.cpu()
    plain = mps_ops.revert(pickle.loads(pickle.dumps(model)))
    cases |= {
        "converted": model,
        "fused": twin,
        "compiled": torch.compile(plain, backend="mps_ops"),
    }
    torch.save(cases, folder / "models.pt")

    # Its weight is large enough for the layer's own operator, and takes no room.
    linear = mps_ops.nn.Linear(256, 256, bias=False)
    linear.weight = nn.Parameter(torch.full((1, 1), 2.0**-8).expand(256, 256))
    layers = linear, mps_ops.nn.Conv2d(4, 4, 3), mps_ops.nn.ConvTranspose2d(4, 4, 2)
    inputs = torch.randn(1, 256), x, x
    traced = [
        (torch.fx.symbolic_trace(nn.Sequential(layer)), values, layer(values).detach())
        for layer, values in zip(layers, inputs, strict=True)
    ]
    torch.save(traced, folder / "fx_modules.pt")


def write_program(folder):
    inputs = torch.randn(2, 4, 4, 4), torch.randn(4, 4, 3, 3) / 6, torch.randn(4, 4) / 2
    program = torch.export.export(AllOperators(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of this machine
    torch.export.save(program, folder / "program.pt2")


def write_tuning(folder):
    calls = [(op, *(torch.randn(size, device="mps") for size in sizes)) for op, *sizes in TUNED]
    depthwise = torch.empty(1, 8, 8, 8), torch.empty(8, 1, 3, 3), None, 1, 0, 1, 8
    configs = [config for call in calls for config in mps_ops.registry.candidates(*call)]
    configs += mps_ops.registry.candidates("conv2d", *depthwise)
    by_kind = {type(config): (config, str(config)) for config in configs}
    functions = mps_ops.fuse, mps_ops.convert, mps_ops.revert
    (folder / "objects.pickle").write_bytes(pickle.dumps((functions, list(by_kind.values()))))

    with mps_ops.tune():
        for op, *operands in calls:
            getattr(ops, op)(*operands)
    shutil.copy(Path(os.environ["MPS_OPS_CACHE"], "tuning.json"), folder)
    chosen = [str(mps_ops.registry.candidates(*call)[0]) for call in calls]
    (folder / "chosen.json").write_text(json.dumps(chosen, indent=2) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    mps_ops.sim.enable("M5")
    write_models(target)
    write_program(target)
    with tempfile.TemporaryDirectory() as os.environ["MPS_OPS_CACHE"]:
        write_tuning(target)
