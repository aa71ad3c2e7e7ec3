"""How tensors become the core's parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

FLOAT_FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def format_of(tensor: Tensor) -> str:
    """The format that holds the tensor's values exactly."""
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.dtype not in FLOAT_FORMATS:
        raise TypeError(
            "moekit takes float32, bfloat16 and float16 tensors on the CPU or a CUDA device, "
            f"but got {tensor.dtype} on {tensor.device}"
        )
    return FLOAT_FORMATS[tensor.dtype]


def readable(tensor: Tensor) -> Tensor:
    """In a type that the core takes for activations."""
    return tensor.float() if format_of(tensor) == "f16" else tensor


class Slot(NamedTuple):
    """A parameter of the core, and how its tensor is laid out."""

    name: str
    transposed: bool = False  # [E, inputs, outputs]
    interleaved: bool = False  # Outputs alternate between gate and up.

    def view(self, tensor: Tensor) -> Tensor:
        """With the core's order of dimensions. Interleaved outputs are [2, half] there."""
        tensor = tensor.mT if self.transposed else tensor
        return tensor.unflatten(1, (-1, 2)).transpose(1, 2) if self.interleaved else tensor

    def to_core(self, tensor: Tensor) -> Any:
        """A capsule in main memory and in the core's layout. It is a copy only if it must be."""
        tensor = self.view(readable(tensor.detach()))
        return to_dlpack((tensor.flatten(1, 2) if self.interleaved else tensor).contiguous().cpu())

    def suits(self, values: Tensor, dtype: torch.dtype) -> bool:
        """Whether values in the core's layout can serve as the tensor."""
        return values.dtype == dtype and not (self.transposed or self.interleaved)

    def from_core(self, values: Tensor, tensor: Tensor) -> Tensor:
        """Fills `tensor`, and returns it."""
        view = self.view(tensor)
        view.copy_(values.reshape(view.shape))
        return tensor
