"""The whole layer, router included, as an `nn.Module`."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit import _core
from moekit._config import Config, PathLike, find_model, read_config, to_text, with_weights
from moekit._layer import MoELayer, Routing, check_per_token, shaped_routing
from moekit.torch import _ops, _packed
from moekit.torch._divided import Whole, as_part
from moekit.torch._engine import Batch, Engine, Handle, attached
from moekit.torch._load import LoadCounter
from moekit.torch._packed import PackedEngine, PackedTensor
from moekit.torch._ranks import Division, Transport
from moekit.torch._slot import FLOAT_FORMATS, Slot, format_of, readable


class _Group(nn.Module):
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


class _Stored(NamedTuple):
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
    origin: Mapping[str, Any] | PathLike | MoELayer | _Stored, division: Division | None
) -> tuple[_core.Layer, Config]:
    """A layer with this rank's initial values, and the config to keep."""
    parallelism = None if division is None else division.parallelism
    if isinstance(origin, MoELayer):
        layer = origin._core.part(parallelism) if parallelism else origin._core
        return layer, origin.config
    if isinstance(origin, _Stored):
        text = _core.Layer.stored_config(origin.path, origin.layer, None)
        layer = _core.Layer.load(origin.path, origin.layer, text, parallelism)
        return layer, json.loads(text)
    given = read_config(origin)
    seed = int(torch.randint(2**31, (), device="cpu"))
    if division is not None:
        seed = int(division.collect("creating a layer", str(seed))[0])
    layer = _core.Layer.create(to_text(given | {"seed": seed}), {}, parallelism)
    return layer, json.loads(layer.config()) | {"seed": given.get("seed", 1)}


def _gather_experts(layer: "MoE", state: dict[str, Any], prefix: str, _: object) -> None:
    assert layer._division is not None
    for key in (prefix + name for name in layer._division.names):
        state[key] = Whole.of(key, state[key], layer._division)


def _select_experts(layer: "MoE", state: dict[str, Any], prefix: str, *_: object) -> None:
    assert layer._division is not None
    for key in state.keys() & {prefix + name for name in layer._division.names}:
        state[key] = layer._division.select(key, state[key])


def _mark_parts(layer: "MoE", *_: object) -> None:
    """Casts and loading may make new parameters."""
    if layer._division is not None:
        for name, parameter in layer.named_parameters():
            if name in layer._division.names:
                as_part(parameter, layer._division)


class MoE(nn.Module):
    """A Mixture-of-Experts layer with ordinary parameters, from a config or an MoELayer.

    A config's initial weights follow `torch.manual_seed`. The arguments `*_loss` weigh the
    auxiliary losses. Call `update_router` after each optimizer step. With `frozen`, it starts as
    after `freeze`, in the format that its source has.

    With a `process_group`, each of its ranks holds some of the experts, placed by `expert_load`
    if that is given. All must then make the same calls, `backward` and `state_dict` included.
    Gradients are those of the sum of their losses.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | PathLike | MoELayer | _Stored,
        *,
        balance_loss: float = 0.0,
        sequence_balance_loss: float = 0.0,
        z_loss: float = 0.0,
        process_group: "dist.ProcessGroup | None" = None,
        expert_load: Iterable[int] | None = None,
        combine: str = "sums",
        frozen: bool = False,
    ) -> None:
        super().__init__()
        if process_group is None and (expert_load is not None or combine != "sums"):
            raise ValueError("expert_load and combine need a process_group")
        division = None if process_group is None else Division(process_group, expert_load, combine)
        self._division = division
        source, settings = _source(config, division)
        if not (frozen or isinstance(config, Mapping | str | os.PathLike)):
            settings = _unquantized(settings)
        if division is not None:
            division.describe(source)
            self.register_state_dict_post_hook(_gather_experts)
            self.register_load_state_dict_pre_hook(_select_experts)
            self.register_load_state_dict_post_hook(_mark_parts)
        specs = source.specs()
        self._names: dict[str, list[str]] = {}  # Of the tensors, by the path of their group.
        for name, (shape, trainable, *_) in specs.items():
            values = torch.empty(shape, dtype=torch.float32, device="cpu")
            if not frozen:
                values.copy_(torch.from_numpy(source.read(name, False)))
            self._add(name, values, trainable)
        slots = [Slot(f"{path}.{name}") for path, names in self._names.items() for name in names]
        self._paths = [(path.split("."), names) for path, names in self._names.items()]
        self._handle = Handle(Engine(settings, slots, LoadCounter(source.choices()), division))
        self._weights: str = settings["experts"]["weights"]
        self._first_expert = [slot.name.startswith("experts.") for slot in slots].index(True)
        self._losses = [float(balance_loss), float(sequence_balance_loss), float(z_loss)]
        self._has_losses = any(self._losses) or source.has_router_loss()
        self._replicas: dist.ProcessGroup | None = None  # DistributedDataParallel's.
        _mark_parts(self)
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
        return cls(_Stored(find_model(model, revision, layer), layer), **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replicas": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        _mark_parts(super()._apply(fn, recurse))
        return self

    def _add(self, name: str, values: Tensor, trainable: bool) -> None:
        path, _, leaf = name.rpartition(".")
        self._names.setdefault(path, []).append(leaf)
        group: nn.Module = self
        for prefix in path.split("."):
            if prefix not in group._modules:
                group.add_module(prefix, _Group())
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
            if type(group) is not _Group or group._forward_pre_hooks or "forward" in group.__dict__:
                tensors += group(names)
                continue
            parameters = group._parameters  # Several times as fast as getattr.
            tensors += [parameters[n] if n in parameters else getattr(group, n) for n in names]
        return tensors

    def _format(self, tensors: list[Tensor], autocast: bool) -> str:
        if self._weights != "f32":
            return self._weights
        return "bf16" if autocast else format_of(tensors[self._first_expert])

    def _admit(
        self, x: Tensor, mask: Tensor | None, token_ids: Tensor | None, seed: Tensor | None
    ) -> tuple[Tensor, str, list[Tensor], Batch]:
        """The arguments of `_ops.run`, for an `x` that is in autocast's type."""
        for name, tensor in ("mask", mask), ("token_ids", token_ids):
            if tensor is not None:
                check_per_token(name, tuple(tensor.shape), tuple(x.shape))
                if tensor.is_floating_point():  # A mask may be additive, with 0 for a token.
                    raise TypeError(f"{name} holds {tensor.dtype}, not booleans or integers")
        batch = Batch(readable(x), None, None, mask, token_ids, seed)
        tensors = self._tensors()
        weights = self._format(tensors, x.dtype == torch.bfloat16 == _ops.autocast_type(x))
        handle, tensors = _ops.admit(self._handle.tensor, tensors, batch)
        return handle, weights, tensors, batch

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        token_ids: Tensor | None = None,
        *,
        return_auxiliary_loss: bool = False,
    ) -> Any:
        """The output for `x`, [..., d_model], or a pair of that and the auxiliary loss.

        `mask` is 0 for padding. Some routers need `token_ids`.
        """
        try:
            trains = self.training and self._has_losses
            if trains and not return_auxiliary_loss and torch.is_grad_enabled():
                raise ValueError(
                    "this layer or its router has auxiliary losses: call it with "
                    "return_auxiliary_loss=True, and add the second result to your loss"
                )
            x = _autocast(x)
            # From PyTorch's generator, which checkpointing rewinds for the recomputation.
            seed = torch.randint(2**62, (), device="cpu") if self.training else None
            admitted = self._admit(x, mask, token_ids, seed)
        except Exception as error:
            self._handle.engine.tell_other_ranks(error)
            raise
        losses = self._losses if return_auxiliary_loss and self._has_losses else None
        y, loss = _ops.run(*admitted, losses)
        if y.dtype != x.dtype:
            y = y.to(x.dtype)
        if not return_auxiliary_loss:
            return y
        if (replicas := self._handle.engine.replicas) > 1:
            # A rank's loss is its part of the whole batch's, and the ranks' losses get averaged.
            loss = loss * replicas
        return y, loss if isinstance(loss, Tensor) else y.new_full((), loss, dtype=torch.float32)

    def route(
        self, x: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Routing:
        """The routing that evaluation would use, as NumPy arrays."""
        handle, *admitted = self._admit(_autocast(x), mask, token_ids, None)
        return shaped_routing(attached(handle).route(*admitted), tuple(x.shape[:-1]))

    def update_router(self, process_group: "dist.ProcessGroup | None" = None) -> float:
        """Updates the router's bias from the load since the last call, and returns the largest
        load over the mean load.

        Replicas of a layer call it together, and sum their loads. `process_group` names them, if
        they are not those of DistributedDataParallel or FSDP2.
        """
        engine, groups = self._handle.engine, self._replica_groups(process_group)
        load = engine.load.of("window", reset=True)
        for group in groups:
            load = Transport(group).reachable(load)
            dist.all_reduce(load, group=group)
        # A layer without weights, whose router needs only its buffers.
        names = {slot.name for slot in engine.slots}
        buffers = {name: b for name, b in self.named_buffers() if name in names}
        borrowed = [(name, False) for name in names - buffers.keys()]
        layer = _core.Layer.create_borrowing(engine.config_text("f32"), borrowed, None)
        for name, buffer in buffers.items():
            layer.write(name, Slot(name).to_core(buffer.clone()), 1)
        ratio = layer.update_router(_core.Load(load.tolist()))
        for name, buffer in buffers.items():
            if buffer.dtype != torch.float32:  # FSDP's mixed precision casts it behind our back.
                buffer.data = buffer.float()
            buffer.copy_(torch.from_numpy(layer.read(name, False)))
        return ratio

    def _replica_groups(self, given: "dist.ProcessGroup | None") -> "list[dist.ProcessGroup]":
        if self._division is not None:  # Its passes count the load of all ranks.
            return []
        if group := given or self._replicas:
            return [group]
        for module in self.modules():
            if isinstance(module, _Group) and module.mesh is not None:
                return module.mesh.get_all_groups()
        if any(hasattr(parameter, "_fsdp_flattened") for parameter in self.parameters()):
            raise ValueError("under FSDP 1, give update_router the replicas' process_group")
        return []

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
        self._weights = engine.weights

    def to_layer(self) -> MoELayer:
        """A copy that needs no PyTorch, and can be saved for C++ and the `moe` command."""
        engine, tensors = self._handle.engine, self._tensors()
        values = {}
        for slot, tensor in zip(engine.slots, tensors, strict=True):
            # Only a matrix for each expert can be quantised, and must keep its words.
            if coded := isinstance(tensor, PackedTensor) and tensor.ndim == 3:
                words = tensor.engine.layer.read(slot.name, True)
                tensor = torch.from_numpy(words).view(torch.int32)
            elif isinstance(tensor, PackedTensor):
                tensor = tensor.engine.read(slot, torch.float32)
            if self._division is not None and slot.name in self._division.names:
                tensor = self._division.gather(slot.name, tensor)
            values[slot.name] = tensor.view(torch.uint32).numpy() if coded else slot.to_core(tensor)
        config = engine.config_text(self._format(tensors, autocast=False))
        return MoELayer.__new__(MoELayer)._adopt(_core.Layer.create(config, values))

    @property
    def config(self) -> Config:
        return read_config(with_weights(self._handle.engine.config, self._weights))

    @property
    def held_experts(self) -> list[int]:
        """The experts whose weights this rank's parameters hold, in their order."""
        if self._division is None:
            return list(range(self._handle.engine.config["experts"]["count"]))
        return list(self._division.held)

    @property
    def window_load(self) -> _core.Load:
        """Of the training passes since the last `update_router`."""
        return _core.Load(self._handle.engine.load.of("window").tolist())

    @property
    def lifetime_load(self) -> _core.Load:
        """Of all training passes."""
        return _core.Load(self._handle.engine.load.of("lifetime").tolist())

    def extra_repr(self) -> str:
        config = self._handle.engine.config
        router, experts = config["router"], config["experts"]
        return (
            f"d_model={config['d_model']}, router={router['type']}, top_k={router['top_k']}, "
            f"experts={experts['count']}, hidden={experts['hidden']}"
        )


def _autocast(x: Tensor) -> Tensor:
    dtype = _ops.autocast_type(x)
    return x if dtype is None else readable(x).to(dtype)


def update_routers(
    model: nn.Module, process_group: "dist.ProcessGroup | None" = None
) -> dict[str, float]:
    """Calls `update_router` on each MoE in `model`, and returns the results by name."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, MoE)}
    return {name: layer.update_router(process_group) for name, layer in layers.items()}
