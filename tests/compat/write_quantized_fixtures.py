"""Writes quantized layers in each of the ways that users may store them.

python write_quantized_fixtures.py FOLDER
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import mps_ops
from mps_ops.nn import QuantizedEmbedding, QuantizedLinear

MODES = "affine", "nf4", "q8_0", "q4_0", "q4_k", "q6_k"
IDS = torch.tensor([2, 0])


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class AllModes(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = QuantizedEmbedding(3, 256, bits=8, group_size=32)
        self.heads = nn.ModuleDict({mode: QuantizedLinear(256, 3, mode=mode) for mode in MODES})

    def forward(self, ids):
        return torch.stack([head(self.embed(ids)) for head in self.heads.values()])


def write(folder):
    from transformers.pytorch_utils import Conv1D

    from mps_ops.families.quantized.samples import sample_weight

    model = AllModes()
    for head in model.heads.values():
        weight = sample_weight(head.packed_weight.format, 3, 256, torch.default_generator, 1 / 16)
        head.load_state_dict(weight.parts, strict=False)
    save_file(model.state_dict() | {"expected": model(IDS).detach()}, folder / "state.safetensors")

    tied = nn.Sequential(Doubled(3, 32), nn.Linear(32, 32), Conv1D(32, 32), nn.Linear(32, 3))
    tied[3].weight = tied[0].weight
    tied[0].weight.data /= 4
    mps_ops.quantize(tied)[2].weight.data += 0.01
    both = nn.ModuleList([model, tied])
    torch.save([(each, each(IDS).detach()) for each in both], folder / "quantized.pt")

    program = torch.export.export(model, (IDS,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of this machine
    torch.export.save(program, folder / "quantized.pt2")


if __name__ == "__main__":
    import write_quantized_fixtures  # so that pickles find its classes by this name

    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    write_quantized_fixtures.write(target)
