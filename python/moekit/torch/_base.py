"""What the modules that hold a core layer's tensors have in common."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from moekit import _core
from moekit._config import Config, PathLike, find_model, read_config, to_text, with_weights
from moekit._layer import MoELayer
from moekit.torch import _ops, _packed
from moekit.torch._engine import Batch, Engine, Handle
from moekit.torch._load import LoadCounter
from moekit.torch._packed import PackedEngine, PackedTensor
from moekit.torch._ranks import Division
from moekit.torch._slot import FLOAT_FORMATS, Slot, format_of, readable


class Group(nn.Module):
    """The tensors whose names share a prefix. Buffers stay f32: bf16 would lose a bias's steps."""

    mesh: Any = None  # Over which FSDP2 shards the parameters, even while it has gathered them.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Parameter) and hasattr(value, "device_mesh"):
            self.mesh = value.device_mesh

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, None if tensor is None else tensor.float(), persistent)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, buffer in buffers.items():
            if self._buffers[name].dtype != torch.float32:
                self._buffers[name] = buffer.to(self._buffers[name].device, torch.float32)
        return self

    def forward(self, names: list[str]) -> list[Tensor]:
        """Pruning, adapters and offloading supply a module's tensors when it is called."""
        return [getattr(self, name) for name in names]


class Stored(NamedTuple):
    path: PathLike
    layer: int | None


def _unquantized(config: Config) -> Config:
    """Quantised values stay exact as floats, and would not if they were rounded again."""
    for section in (config["experts"], config.get("shared_experts", {})):
        for key in section:
            if key.endswith("weights") and section[key] not in FLOAT_FORMATS.values():
                section[key] = "f32"
    return config


def _source(
    origin: Mapping[str, Any] | PathLike | MoELayer | Stored, division: Division | None
) -> tuple[_core.Layer, Config]:
    """A layer with this rank's initial values, and the config to keep."""
    parallelism = None if division is None else division.parallelism
    if isinstance(origin, MoELayer):
        layer = origin._core.part(parallelism) if parallelism else origin._core
        return layer, origin.config
    if isinstance(origin, Stored):
        text = _core.Layer.stored_config(origin.path, origin.layer, None)
        layer = _core.Layer.load(origin.path, origin.layer, text, parallelism)
        return layer, json.loads(text)
    given = read_config(origin)
    seed = int(torch.randint(2**31, (), device="cpu"))
    if division is not None:
        seed = int(division.collect("creating a layer", str(seed))[0])
    layer = _core.Layer.create(to_text(given | {"seed": seed}), {}, parallelism)
    return layer, json.loads(layer.config()) | {"seed": given.get("seed", 1)}


def open_source(
    origin: Mapping[str, Any] | PathLike | MoELayer | Stored,
    frozen: bool,
    division: Division | None = None,
) -> tuple[_core.Layer, Config]:
    """As `_source`, with a config that keeps stored values exact."""
    source, settings = _source(origin, division)
    exact = frozen or isinstance(origin, Mapping | str | os.PathLike)
    return source, settings if exact else _unquantized(settings)


def autocast(x: Tensor) -> Tensor:
    dtype = _ops.autocast_type(x)
    return x if dtype is None else readable(x).to(dtype)


class LayerModule(nn.Module):
    """Has a layer's parameters and buffers under their own names, and lends them to each pass."""

    def _adopt(
        self,
        source: _core.Layer,
        settings: Config,
        prefix: str,
        frozen: bool,
        division: Division | None = None,
    ) -> None:
        """Takes the tensors of `source` whose names start with `prefix`."""
        specs = {name: spec for name, spec in source.specs().items() if name.startswith(prefix)}
        self._names: dict[str, list[str]] = {}  # Of the tensors, by the path of their group.
        for name, (shape, trainable, *_, under_adapter) in specs.items():
            values = torch.empty(shape, dtype=torch.float32, device="cpu")
            if not frozen:
                values.copy_(torch.from_numpy(source.read(name, False)))
            self._add(name, values, trainable)
            if under_adapter:
                self.get_parameter(name).requires_grad_(False)
        slots = [Slot(f"{path}.{name}") for path, names in self._names.items() for name in names]
        self._paths = [(path.split("."), names) for path, names in self._names.items()]
        load = LoadCounter(source.choices(), source.router_traits()["observed"])
        self._handle = Handle(Engine(settings, slots, load, division))
        self._weights: str = settings["experts"]["weights"]
        self._first_expert = [slot.name.startswith("experts.") for slot in slots].index(True)
        if frozen:
            words = {name: source.read(name, True) for name in specs}
            self._install(PackedEngine(self._handle.engine, self._weights, words, None))

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        layer: int | None = None,
        *,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """One layer of a folder, a file or a Hub name. A rank reads only its own experts."""
        return cls(Stored(find_model(model, revision, layer), layer), **options)

    def _add(self, name: str, values: Tensor, trainable: bool) -> None:
        path, _, leaf = name.rpartition(".")
        self._names.setdefault(path, []).append(leaf)
        group: nn.Module = self
        for prefix in path.split("."):
            if prefix not in group._modules:
                group.add_module(prefix, Group())
            group = group.get_submodule(prefix)
        if trainable:
            group.register_parameter(leaf, nn.Parameter(values))
        else:
            group.register_buffer(leaf, values)

    def _tensors(self) -> list[Tensor]:
        tensors = []
        for path, names in self._paths:
            group: Any = self
            for name in path:
                group = group._modules[name]
            if type(group) is not Group or group._forward_pre_hooks or "forward" in group.__dict__:
                tensors += group(names)
                continue
            parameters = group._parameters  # Several times as fast as getattr.
            tensors += [parameters[n] if n in parameters else getattr(group, n) for n in names]
        return tensors

    def _admit(self, batch: Batch) -> tuple[Tensor, str, list[Tensor], Batch]:
        """The arguments of `_ops.run`, for an input that is in autocast's type."""
        x, tensors = batch.x, self._tensors()
        weights = self._format(tensors, x.dtype == torch.bfloat16 == _ops.autocast_type(x))
        handle, tensors = _ops.admit(self._handle.tensor, tensors, batch)
        return handle, weights, tensors, batch

    def _format(self, tensors: list[Tensor], autocast: bool) -> str:
        if self._weights != "f32":
            return self._weights
        return "bf16" if autocast else format_of(tensors[self._first_expert])

    def freeze(self, weights: str | None = None) -> Self:
        """Packs all the weights for inference, in place, and frees the originals.

        `weights` is a format for the routed experts, such as "int8". By default it stays.
        """
        tensors = self._tensors()
        if any(isinstance(tensor, PackedTensor) for tensor in tensors):
            if weights not in (None, self._weights):
                raise ValueError(f"the layer is already packed as {self._weights}")
            return self
        plain = dict(self.named_parameters()) | dict(self.named_buffers())
        for slot, tensor in zip(self._handle.engine.slots, tensors, strict=True):
            if plain.get(slot.name) is not tensor or hasattr(tensor, "device_mesh"):
                raise ValueError(
                    f"freeze cannot pack {slot.name}, which is pruned, parametrised, offloaded or "
                    "sharded: make it a plain parameter first"
                )
        weights = weights or self._format(tensors, autocast=False)
        self._install(PackedEngine.of(self._handle.engine, weights, tensors))
        return self

    def _install(self, engine: PackedEngine) -> None:
        places = [(self.get_submodule(p), n) for p, names in self._names.items() for n in names]
        _packed.install(engine, places)
        self._weights = str(engine.weights)

    @property
    def config(self) -> Config:
        return read_config(with_weights(self._handle.engine.config, self._weights))

    @property
    def lifetime_load(self) -> _core.Load:
        """Of all counted passes."""
        return _core.Load(self._handle.engine.load.of("lifetime").tolist())
