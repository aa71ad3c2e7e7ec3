"""How tensors become the core's parameters."""

from dataclasses import dataclass
from typing import Any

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
    """In a type that the core reads."""
    return tensor.float() if format_of(tensor) == "f16" else tensor


@dataclass(frozen=True)
class Slot:
    """A parameter of the core, and how its tensor is laid out."""

    name: str
    transposed: bool = False  # [E, inputs, outputs]
    interleaved: bool = False  # Outputs alternate between gate and up.

    def arranged(self, tensor: Tensor) -> Tensor:
        """In the core's layout, which is a copy only if it must be."""
        tensor = readable(tensor.detach())
        if self.transposed:
            tensor = tensor.mT
        if self.interleaved:
            tensor = tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        return tensor.contiguous()

    def to_core(self, tensor: Tensor) -> Any:
        """The same in main memory, as a capsule."""
        return to_dlpack(self.arranged(tensor).cpu())

    def from_core(self, tensor: Tensor) -> Tensor:
        if self.interleaved:
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return (tensor.mT if self.transposed else tensor).contiguous()
