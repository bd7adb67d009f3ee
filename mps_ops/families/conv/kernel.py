"""Names and assembles the kernels in kernels/conv/."""

from abc import abstractmethod
from dataclasses import dataclass

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.gemm.epilogue import assemble_with, name_suffix
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.runtime.plan import Kernel

Macros = dict[str, str | int]


@dataclass(frozen=True)
class ConvKernel(Kernel):
    role: ConvPass
    dtype: torch.dtype
    epilogue: Epilogue

    @abstractmethod
    def _specialisation(self) -> tuple[str, str, Macros]:
        """Returns its file, its part of the kernel name, and its own macros."""

    @property
    def name(self) -> str:
        own = self._specialisation()[1].replace(" ", "_")
        return f"conv_{self.role}_{METAL_TYPES[self.dtype]}_{own}{name_suffix(self.epilogue)}"

    @property
    def source(self) -> str:
        file, _, macros = self._specialisation()
        return assemble_with(
            self.epilogue,
            self.dtype,
            f"conv/{file}.metal",
            KERNEL_NAME=self.name,
            TRANSPOSED=self.role is ConvPass.TRANSPOSED,
            WEIGHT_GRAD=self.role is ConvPass.WEIGHT_GRAD,
            **macros,
        )
