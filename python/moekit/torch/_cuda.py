"""All that we ask of PyTorch about GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack


def gpu_of(tensor: Tensor) -> torch.device | None:
    return tensor.device if tensor.is_cuda else None


@contextmanager
def current_stream(device: torch.device) -> Iterator[int]:
    """Makes `device` the thread's own, and gives the handle of its current stream."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream(device).cuda_stream


def is_capturing() -> bool:
    """Inside `current_stream`."""
    return torch.cuda.is_current_stream_capturing()


def wait(device: torch.device) -> None:
    torch.cuda.synchronize(device)


def allocate(gpu: int, size: int) -> torch.UntypedStorage:
    """Through the allocator itself, which no mode or tracer sees."""
    return torch.UntypedStorage(size, device=torch.device("cuda", gpu))


def export(tensor: Tensor) -> Any:
    """Unlike `__dlpack__`, this makes no stream wait for another."""
    return to_dlpack(tensor)
