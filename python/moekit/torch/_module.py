"""The whole layer, router included, as an `nn.Module`."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit import _core
from moekit._config import Config, PathLike, find_model, read_config, to_text
from moekit._layer import MoELayer, Routing, check_per_token, shaped_routing
from moekit.torch import _ops
from moekit.torch._engine import Engine
from moekit.torch._gpu import check_device
from moekit.torch._ranks import Division
from moekit.torch._slot import FLOAT_FORMATS, Slot, format_of, readable


class _Group(nn.Module):
    """The tensors whose names share a prefix. Buffers stay f32: bf16 would lose a bias's steps."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, buffer in buffers.items():
            if self._buffers[name].dtype != torch.float32:
                self._buffers[name] = buffer.to(self._buffers[name].device, torch.float32)
        return self


def _per_token(
    x: Tensor, mask: Tensor | None, token_ids: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """In main memory, where the core reads them for any device."""
    if mask is not None:
        check_per_token("mask", tuple(mask.shape), tuple(x.shape))
        if mask.is_floating_point():  # It may be an additive one, in which 0 marks a token.
            raise TypeError(f"mask holds {mask.dtype}, but must hold booleans or integers")
        mask = (mask != 0).to("cpu", torch.uint8).contiguous()
    if token_ids is not None:
        check_per_token("token_ids", tuple(token_ids.shape), tuple(x.shape))
        if token_ids.is_floating_point():
            raise TypeError(f"token_ids holds {token_ids.dtype}, but must hold integers")
        wide = token_ids.cpu()
        token_ids = wide.int().contiguous()
        if not torch.compiler.is_compiling() and not torch.equal(token_ids.to(wide.dtype), wide):
            raise ValueError("token_ids must be integers that fit in 32 bits")
    return mask, token_ids


@dataclass(frozen=True)
class _Stored:
    path: PathLike
    layer: int | None


def _unquantized(config: Config) -> Config:
    """Quantised values stay exact as floats, and would not if they were rounded again."""
    for section in (config["experts"], config.get("shared_experts", {})):
        if section.get("weights", "f32") not in FLOAT_FORMATS.values():
            section["weights"] = "f32"
    return config


def _source(
    origin: Mapping[str, Any] | PathLike | MoELayer | _Stored, division: Division | None
) -> tuple[_core.Layer, Config]:
    """A layer with this rank's initial values, and the config to keep."""
    parallelism = None if division is None else division.parallelism
    if isinstance(origin, MoELayer):
        layer = origin._core.part(parallelism) if parallelism else origin._core
        return layer, _unquantized(origin.config)
    if isinstance(origin, _Stored):
        text = _core.Layer.stored_config(origin.path, origin.layer, None)
        layer = _core.Layer.load(origin.path, origin.layer, text, parallelism)
        return layer, _unquantized(json.loads(text))
    given = read_config(origin)
    seed = int(torch.randint(2**31, (), device="cpu"))
    if division is not None:
        seed = int(division.collect("creating a layer", str(seed))[0])
    layer = _core.Layer.create(to_text(given | {"seed": seed}), {}, parallelism)
    return layer, json.loads(layer.config()) | {"seed": given.get("seed", 1)}


def _gather_experts(layer: "MoE", state: dict[str, Any], prefix: str, _: object) -> None:
    assert layer._division is not None
    for key in (prefix + name for name in layer._division.names):
        state[key] = layer._division.gather(key, state[key])


def _select_experts(layer: "MoE", state: dict[str, Any], prefix: str, *_: object) -> None:
    assert layer._division is not None
    for key in state.keys() & {prefix + name for name in layer._division.names}:
        state[key] = layer._division.select(key, state[key])


class MoE(nn.Module):
    """A Mixture-of-Experts layer with ordinary parameters, from a config or an MoELayer.

    A config's initial weights follow `torch.manual_seed`. The arguments `*_loss` weigh the
    auxiliary losses. Call `update_router` after each optimizer step.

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
    ) -> None:
        super().__init__()
        if process_group is None and (expert_load is not None or combine != "sums"):
            raise ValueError("expert_load and combine need a process_group")
        division = None if process_group is None else Division(process_group, expert_load, combine)
        source, settings = _source(config, division)
        if division is not None:
            division.describe(source)
            self.register_state_dict_post_hook(_gather_experts)
            self.register_load_state_dict_pre_hook(_select_experts)
        specs = source.specs()
        self._paths = [name.split(".") for name in specs]
        for name, (_, trainable) in specs.items():
            self._add(name, torch.from_numpy(source.read(name, False)).clone(), trainable)
        self._engine = Engine(settings, [Slot(name) for name in specs], source.choices(), division)
        self._weights: str = settings["experts"]["weights"]
        self._first_expert = [name.startswith("experts.") for name in specs].index(True)
        self._losses = [float(balance_loss), float(sequence_balance_loss), float(z_loss)]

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

    @property
    def _division(self) -> Division | None:
        return self._engine.division

    def _add(self, name: str, values: Tensor, trainable: bool) -> None:
        *prefixes, leaf = name.split(".")
        group: nn.Module = self
        for prefix in prefixes:
            if prefix not in group._modules:
                group.add_module(prefix, _Group())
            group = group.get_submodule(prefix)
        if trainable:
            group.register_parameter(leaf, nn.Parameter(values))
        else:
            group.register_buffer(leaf, values)

    def _tensors(self) -> list[Tensor]:
        tensors = []
        for path in self._paths:
            found: Any = self
            for name in path:
                found = getattr(found, name)
            tensors.append(found)
        return tensors

    def _format(self, tensors: list[Tensor], autocast: bool) -> str:
        if self._weights != "f32":
            return self._weights
        return "bf16" if autocast else format_of(tensors[self._first_expert])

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
        tensors = self._tensors()
        try:
            if self.training and any(self._losses) and not return_auxiliary_loss:
                raise ValueError(
                    "this layer has auxiliary losses: call it with return_auxiliary_loss=True, "
                    "and add the second result to your loss"
                )
            x, autocast = _autocast(x)
            mask, token_ids = _per_token(x, mask, token_ids)
            rows = readable(x)
            weights = self._format(tensors, autocast)
        except Exception as error:
            self._engine.tell_other_ranks(error)
            raise
        y, loss = _ops.run(
            self._engine,
            weights,
            tensors,
            rows,
            mask=mask,
            token_ids=token_ids,
            # From PyTorch's generator, which checkpointing rewinds for the recomputation.
            seed=torch.randint(2**62, (), device="cpu") if self.training else None,
            losses=self._losses if return_auxiliary_loss else [0.0, 0.0, 0.0],
        )
        if y.dtype != x.dtype:
            y = y.to(x.dtype)
        if not return_auxiliary_loss:
            return y
        if self._engine.replicas > 1:
            # A rank's loss is its part of the whole batch's, and the ranks' losses get averaged.
            loss = loss * self._engine.replicas
        return y, loss if isinstance(loss, Tensor) else y.new_full((), loss, dtype=torch.float32)

    def route(
        self, x: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Routing:
        """The routing that evaluation would use, as NumPy arrays."""
        x, autocast = _autocast(x)
        tensors = self._tensors()
        layer = self._engine.layer(tensors, self._format(tensors, autocast))
        check_device("the input", x, self._engine.device)
        arrays = [_ops.export(t) for t in (readable(x).cpu(), *_per_token(x, mask, token_ids))]
        table = layer.route(arrays[0], arrays[1], arrays[2], 0, torch.get_num_threads())
        return shaped_routing(table, tuple(x.shape[:-1]))

    def update_router(self) -> float:
        """Updates the router's bias from the load since the last call, and returns the largest
        load over the mean load."""
        if not self._engine.is_packed:
            tensors = self._tensors()
            self._engine.pack(tensors, self._format(tensors, autocast=False))
        return self._engine.update_router(dict(self.named_buffers()))

    def to_layer(self) -> MoELayer:
        """A copy that needs no PyTorch, and can be saved for C++ and the `moe` command."""
        tensors = self._tensors()
        weights = self._format(tensors, autocast=False)
        if self._division is not None:
            state = self.state_dict()
            tensors = [state[slot.name] for slot in self._engine.slots]
        core = self._engine.create(tensors, weights, whole=True)
        return MoELayer.__new__(MoELayer)._adopt(core)

    @property
    def config(self) -> Config:
        return read_config(self._engine.config)

    @property
    def held_experts(self) -> list[int]:
        """The experts whose weights this rank's parameters hold, in their order."""
        if self._division is None:
            return list(range(self._engine.config["experts"]["count"]))
        return self._division.held

    @property
    def window_load(self) -> _core.Load:
        """Of the training passes since the last `update_router`."""
        return self._engine.load().window

    @property
    def lifetime_load(self) -> _core.Load:
        """Of all training passes."""
        return self._engine.load().lifetime

    def extra_repr(self) -> str:
        config = self._engine.config
        router, experts = config["router"], config["experts"]
        return (
            f"d_model={config['d_model']}, router={router['type']}, top_k={router['top_k']}, "
            f"experts={experts['count']}, hidden={experts['hidden']}"
        )


def _autocast(x: Tensor) -> tuple[Tensor, bool]:
    """`x` in the type of the enclosing autocast, and whether that is bf16."""
    dtype = _ops.autocast_type(x)
    if dtype is None:
        return x, False
    x = readable(x).to(dtype)
    return x, x.dtype == torch.bfloat16


def update_routers(model: nn.Module) -> dict[str, float]:
    """Calls `update_router` on each MoE in `model`, and returns the results by name."""
    return {name: m.update_router() for name, m in model.named_modules() if isinstance(m, MoE)}
