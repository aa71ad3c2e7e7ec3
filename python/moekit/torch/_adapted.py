"""Engines whose calls also bring the factors of low-rank adapters."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from moekit import _core
from moekit._config import Config
from moekit.torch._engine import Engine, Gpu, stream_of
from moekit.torch._packed import PackedEngine
from moekit.torch._slot import Slot

type Ranks = tuple[tuple[Slot, int], ...]  # Of the adapted matrices.


def factors_of(slots: Mapping[str, Slot], adapters: Mapping[str, Sequence[Tensor]]) -> Any:
    """The ranks, and the tensors in their order. Both mappings are by the module's attribute."""
    names = sorted(adapters)
    ranks = tuple((slots[name], adapters[name][0].shape[1]) for name in names)
    return ranks, [factor for name in names for factor in adapters[name]]


def adapt(base: Engine, ranks: Ranks, weights: str) -> Engine:
    options: Config = {"lora_format": weights}
    slots: list[Slot] = []
    for slot, rank in ranks:
        options[f"{slot.name.removeprefix('experts.')}_lora_rank"] = rank
        slots += Slot(f"{slot.name}_lora_a"), Slot(f"{slot.name}_lora_b", False, slot.interleaved)
    if isinstance(base, PackedEngine):
        return _OverPacked(base, options, slots)
    config = base.config | {"experts": base.config["experts"] | options}
    return Engine(config, [*base.slots, *slots], base.load, None)


class _OverPacked(Engine):
    """Its layers share the weights of a packed engine's."""

    def __init__(self, base: PackedEngine, options: Config, slots: Sequence[Slot]) -> None:
        super().__init__(base.config, slots, base.load, None)
        self._base, self._options = base, options
        self._over: _core.Layer | None = None
        self._layers: dict[int | None, _core.Layer] = {}  # By stream.

    def __reduce__(self) -> Any:
        return _OverPacked, (self._base, self._options, self.slots)

    def _take(self, weights: str, gpu: Gpu, stream: int | None) -> tuple[_core.Layer, list[Any]]:
        self._base.move(gpu)
        if self._over is not self._base.layer:
            self._over, self._layers = self._base.layer, {}
        if stream not in self._layers:
            borrowed = [(slot.name, slot.interleaved) for slot in self.slots]
            with stream_of(gpu):
                layer = self._base.layer.with_adapters(json.dumps(self._options), borrowed)
            self._layers[stream] = layer
        return self._layers[stream], []
