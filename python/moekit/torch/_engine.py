"""A core layer whose packed weights follow PyTorch tensors."""

import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from moekit import _core
from moekit._config import Config, to_text, with_weights
from moekit.torch import _watch
from moekit.torch._ranks import Division

_FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_serials = itertools.count()
_engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


def format_of(tensor: Tensor) -> str:
    """The format that holds the tensor's values exactly."""
    if not tensor.is_cpu or tensor.dtype not in _FORMATS:
        raise TypeError(
            "moekit takes float32, bfloat16 and float16 tensors on the CPU, "
            f"but got {tensor.dtype} on {tensor.device}"
        )
    return _FORMATS[tensor.dtype]


def readable(tensor: Tensor) -> Tensor:
    """In a type that the core reads."""
    return tensor.float() if format_of(tensor) == "f16" else tensor


@dataclass(frozen=True)
class Slot:
    """A parameter of the core, and how its tensor is laid out."""

    name: str
    transposed: bool = False  # [E, inputs, outputs]
    interleaved: bool = False  # Outputs alternate between gate and up.

    def to_core(self, tensor: Tensor) -> Any:
        tensor = readable(tensor.detach())
        if self.transposed:
            tensor = tensor.mT
        if self.interleaved:
            tensor = tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        return to_dlpack(tensor.contiguous())

    def from_core(self, tensor: Tensor) -> Tensor:
        if self.interleaved:
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return (tensor.mT if self.transposed else tensor).contiguous()


class Engine:
    """Each call brings the tensors, in the order of `slots`, or none if the weights are packed."""

    division: Division | None = None  # Also of an engine that was pickled without one.

    def __init__(
        self, config: Config, slots: Sequence[Slot], choices: int, division: Division | None = None
    ) -> None:
        self.config = config
        self.division = division
        self.slots = tuple(slots)
        self.statistics = _core.Statistics(choices)
        self._layer: _core.Layer | None = None
        self._format: str | None = None
        self._stamps: list[Hashable | None] = []
        self._register()

    def _register(self) -> None:
        serial = next(_serials)
        _engines[serial] = self
        # A tensor, so that layers of one shape can share their compiled code.
        with torch.inference_mode(False):
            self.handle = torch.tensor(serial, device="cpu")

    @staticmethod
    def find(handle: Tensor) -> "Engine":
        return _engines[int(handle)]

    @property
    def is_packed(self) -> bool:
        return self._layer is not None

    def create(self, tensors: Sequence[Tensor], weights: str, whole: bool = False) -> _core.Layer:
        """A new layer in that format: this rank's part, unless the tensors are `whole`."""
        parallelism = None if whole or self.division is None else self.division.parallelism
        values = {s.name: s.to_core(t) for s, t in zip(self.slots, tensors, strict=True)}
        return _core.Layer.create(to_text(with_weights(self.config, weights)), values, parallelism)

    def pack(self, tensors: Sequence[Tensor], weights: str) -> _core.Layer:
        """Replaces the engine's own layer."""
        self._layer = None
        layer = self.create(tensors, weights)
        self._stamps = [None] * len(tensors)
        self._layer, self._format = layer, weights
        return layer

    def layer(self, tensors: Sequence[Tensor] = (), weights: str | None = None) -> _core.Layer:
        """The layer, holding the present values of `tensors`."""
        layer = self._layer
        if layer is None or (tensors and weights != self._format):
            assert weights is not None
            layer = self.pack(tensors, weights)
        for index, tensor in enumerate(tensors):
            stamp = _watch.stamp(tensor)
            if stamp is None or stamp != self._stamps[index]:
                self._refresh(layer, index, tensor, stamp)
        return layer

    def _refresh(self, layer: _core.Layer, index: int, tensor: Tensor, stamp: object) -> None:
        slot = self.slots[index]
        if stamp is None:
            _watch.own(tensor)
        stamp = _watch.stamp(tensor)
        layer.write(slot.name, slot.to_core(tensor), torch.get_num_threads())
        self._stamps[index] = stamp if _watch.resume(tensor) else None

    def update_router(self, buffers: dict[str, Tensor]) -> float:
        """Changes `buffers` in place, and leaves the weights for the next call to repack."""
        layer = self.layer()
        for name, buffer in buffers.items():
            layer.write(name, Slot(name).to_core(buffer), torch.get_num_threads())
        ratio = layer.update_router(self.statistics)
        for name, buffer in buffers.items():
            buffer.copy_(torch.from_numpy(layer.read(name, False)))
        return ratio

    def __getstate__(self) -> dict[str, Any]:
        """Without the packed weights, which the next call brings again."""
        return self.__dict__ | {"_layer": None, "handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()


class PackedEngine(Engine):
    """Holds the only copy of its weights."""

    def __getstate__(self) -> dict[str, Any]:
        # As words, since rounding to a format again need not give the same values.
        words = {slot.name: self.layer().read(slot.name, True) for slot in self.slots}
        return super().__getstate__() | {"words": words}

    def __setstate__(self, state: dict[str, Any]) -> None:
        words = state.pop("words")
        super().__setstate__(state)
        config = with_weights(self.config, state["_format"])
        self._layer = _core.Layer.create(to_text(config), words)
