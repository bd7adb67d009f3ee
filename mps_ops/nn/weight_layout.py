"""What convert(channels_last=True) does to a layer."""

from typing import Any

import torch

from mps_ops.ops.conv.call import is_channels_last


class WeightLayout(torch.nn.Module):
    """A weight that we have moved is saved as it was, since safetensors takes no other layout."""

    _weight_is_moved = False

    def _move_weight_to_channels_last(self) -> None:
        weight = dict(self.named_parameters(recurse=False)).get("weight")  # or a hook computes it
        if weight is not None and not is_channels_last(weight):
            weight.data = weight.data.to(memory_format=torch.channels_last)
            self._weight_is_moved = True

    def _move_weight_back(self) -> None:
        weight = dict(self.named_parameters(recurse=False)).get("weight")
        if vars(self).pop("_weight_is_moved", False) and weight is not None:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        key = f"{prefix}weight"
        if self._weight_is_moved and not keep_vars and key in destination:
            destination[key] = destination[key].contiguous()
