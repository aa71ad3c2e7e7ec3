"""A core layer whose packed weights follow PyTorch tensors."""

import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from moekit import _core
from moekit._config import Config, to_text, with_weights
from moekit.torch import _cuda, _watch
from moekit.torch._gpu import GpuLayer, check_device, cuda_config
from moekit.torch._ranks import Division
from moekit.torch._slot import Slot

_serials = itertools.count()
_engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


class Engine:
    """Each call brings the tensors, in the order of `slots`, or none if the weights are packed."""

    _lends = True

    def __init__(
        self, config: Config, slots: Sequence[Slot], choices: int, division: Division | None = None
    ) -> None:
        self.config = config
        self.division = division
        self.slots = tuple(slots)
        self.statistics = _core.Statistics(choices)
        self.replicas = 0  # Under `data_parallel`, the ranks over which gradients are means.
        self.gpu: GpuLayer | None = None  # The layer, if it is on a GPU.
        self._in_graphs: tuple[GpuLayer, ...] = ()  # Earlier ones that graphs refer to.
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

    @property
    def device(self) -> torch.device | None:
        """Of the packed layer. None is the CPU."""
        return None if self.gpu is None else self.gpu.device

    @property
    def _parallelism(self) -> _core.Parallelism | None:
        return None if self.division is None else self.division.parallelism

    def tell_other_ranks(self, error: Exception) -> None:
        """For an error from outside the core. The others would wait for this rank."""
        if self.division is not None:
            self.division.report(str(error))

    def check_call(self, x: Tensor) -> None:
        try:
            check_device("the input", x, self.device)
        except Exception as error:
            self.tell_other_ranks(error)
            raise
        if self.division is None or self.replicas > 0:
            return
        if DistributedDataParallel._get_active_ddp_module() is not None:
            raise RuntimeError(
                "DistributedDataParallel takes each rank's experts for copies of rank 0's: "
                "wrap the model with moekit.torch.data_parallel instead"
            )

    def load(self) -> _core.Statistics:
        """`statistics`, with what GPUs have counted, for which it waits."""
        for gpu in (self.gpu, *self._in_graphs):
            if gpu is not None:
                gpu.move_load(self.statistics)
        return self.statistics

    def create(self, tensors: Sequence[Tensor], weights: str, whole: bool = False) -> _core.Layer:
        """A new layer in that format: this rank's part, unless the tensors are `whole`."""
        values = {s.name: s.to_core(t) for s, t in zip(self.slots, tensors, strict=True)}
        config = to_text(with_weights(self.config, weights))
        return _core.Layer.create(config, values, None if whole else self._parallelism)

    def _drop_layer(self) -> None:
        self.load()
        if self.gpu is not None and self.gpu.captured:
            self._in_graphs += (self.gpu,)
        self._layer = self.gpu = None

    def pack(self, tensors: Sequence[Tensor], weights: str) -> _core.Layer:
        """Replaces the engine's own layer, by one where the tensors are."""
        self._drop_layer()
        if _cuda.gpu_of(tensors[0]) is None:
            for slot, tensor in zip(self.slots, tensors, strict=True):
                check_device(slot.name, tensor, None)
            layer = self.create(tensors, weights)
        else:
            config = with_weights(self.config, weights)
            self.gpu = GpuLayer.create(config, self.slots, tensors, self._parallelism, self._lends)
            layer = self.gpu.core
        self._stamps = [None] * len(tensors)
        self._layer, self._format = layer, weights
        return layer

    def layer(
        self, tensors: Sequence[Tensor] = (), weights: str | None = None, training: bool = False
    ) -> _core.Layer:
        """The layer, holding the present values of `tensors`."""
        layer = self._layer
        if layer is None or (
            tensors and (weights != self._format or _cuda.gpu_of(tensors[0]) != self.device)
        ):
            assert weights is not None
            layer = self.pack(tensors, weights)
        if self.gpu is not None:
            self.gpu.follow(tensors, training)
            return layer
        for index, tensor in enumerate(tensors):
            stamp = _watch.stamp(tensor)
            if stamp is None or stamp != self._stamps[index]:
                self._refresh(layer, index, tensor, stamp)
        return layer

    def _refresh(self, layer: _core.Layer, index: int, tensor: Tensor, stamp: object) -> None:
        slot = self.slots[index]
        check_device(slot.name, tensor, None)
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
        ratio = layer.update_router(self.load())
        for name, buffer in buffers.items():
            buffer.copy_(torch.from_numpy(layer.read(name, False)))
            if self.gpu is not None and _cuda.gpu_of(buffer) == self.gpu.device:
                self.gpu.refresh(name, buffer)  # Or the next pass would wait to do so.
        return ratio

    def __getstate__(self) -> dict[str, Any]:
        """Without the packed weights, which the next call brings again."""
        self.load()
        return self.__dict__ | {"_layer": None, "handle": None, "gpu": None, "_in_graphs": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()


class PackedEngine(Engine):
    """Holds the only copy of its weights."""

    _lends = False

    def _words(self) -> dict[str, Any]:
        """Rounding to a format again need not give the same values."""
        return {slot.name: self.layer().read(slot.name, True) for slot in self.slots}

    def _adopt(self, words: dict[str, Any], device: torch.device | None) -> None:
        assert self._format is not None
        config = with_weights(self.config, self._format)
        if device is None:
            gpu, layer = None, _core.Layer.create(to_text(config), words)
        else:
            with _cuda.current_stream(device):
                layer = _core.Layer.create(cuda_config(config), words)
            gpu = GpuLayer(layer, self.slots, device)
        self._drop_layer()
        self._layer, self.gpu = layer, gpu

    def move(self, device: torch.device | None) -> None:
        if device != self.device:
            self._adopt(self._words(), device)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"words": self._words()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In main memory, until its module moves it."""
        words = state.pop("words")
        super().__setstate__(state)
        self._adopt(words, None)
