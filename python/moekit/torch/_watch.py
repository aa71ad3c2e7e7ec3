"""Tells whether a tensor may have been written, without reading it.

A tensor's version misses writes through `.data` and by fused optimizers. So its storage is marked
copy-on-write instead, with nobody to share it. PyTorch clears that mark, without copying, whenever
it hands out a pointer that can write. This file holds all our use of that private interface.
"""

import itertools
from collections.abc import Hashable

import torch

_serials = itertools.count()


def stamp(tensor: torch.Tensor) -> Hashable | None:
    """Equal stamps mean equal values. None means that the tensor cannot be watched."""
    storage = tensor.untyped_storage()
    # The serial is the storage's, since several layers may watch one.
    serial = getattr(storage, "_moekit_serial", None)
    if serial is None or not torch._C._is_cow_tensor(tensor):
        if not resume(tensor):
            return None
        serial = storage._moekit_serial = next(_serials)
    return serial, tensor.storage_offset(), tensor.stride(), tensor.shape, tensor.dtype


def resume(tensor: torch.Tensor) -> bool:
    """Keeps the stamp after we have read the tensor, which PyTorch takes for a write."""
    storage = tensor.untyped_storage()
    # `.numpy()` fixes a storage's size, and the array then writes without asking. Two references
    # are those of `tensor` and `storage`.
    if not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > 2:
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory is not PyTorch's own.
        return False
    return bool(torch._C._is_cow_tensor(tensor))  # On a GPU it may have copied instead.


def own(tensor: torch.Tensor) -> None:
    """Moves a tensor that lies in a mapped file to PyTorch's own memory, which can be watched."""
    storage = tensor.untyped_storage()
    if storage.resizable() or storage.is_shared() or not tensor.is_leaf:
        return
    if _is_in_file(storage.data_ptr()):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()


def _is_in_file(address: int) -> bool:
    """Whether the address is in a private mapping of a file, which no other process writes."""
    with open("/proc/self/maps", "rb") as mappings:
        for mapping in mappings:
            span, permissions, _, _, inode = mapping.split()[:5]
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return inode != b"0" and permissions.endswith(b"p")
    return False
