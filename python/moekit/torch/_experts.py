"""The routed experts of transformers' models: the modules of `use_experts_implementation`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moekit.torch import _activation, _adapted, _ops
from moekit.torch._engine import Batch, Engine, Handle, attached
from moekit.torch._load import LoadCounter
from moekit.torch._packed import PackedTensor
from moekit.torch._slot import Slot, format_of, readable

MATRICES = ("down_proj", "gate_up_proj", "up_proj")
# A and B, by the attribute of the matrix that they adapt.
type Adapters = Mapping[str, Sequence[Tensor]]

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_KNOWN_FLAGS = (*_FLAGS, "has_post_expert_norm")


def is_experts(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in _FLAGS)


def matrices_of(experts: nn.Module) -> tuple[str, str]:
    return "down", "gate_up" if experts.has_gate else "up"


def slots_of(experts: nn.Module) -> dict[str, Slot]:
    """By the module's attribute. The down projection comes first."""
    slots = {}
    for matrix in matrices_of(experts):
        interleaved = matrix == "gate_up" and not experts.is_concatenated
        slots[f"{matrix}_proj"] = Slot(f"experts.{matrix}", experts.is_transposed, interleaved)
        if experts.has_bias:
            slots[f"{matrix}_proj_bias"] = Slot(f"experts.{matrix}_bias", False, interleaved)
    return slots


def _unknown(experts: nn.Module) -> list[str]:
    """The flags and tensors that may change what the experts compute, and that we do not read."""
    from transformers.integrations.moe import use_experts_implementation

    options = inspect.signature(use_experts_implementation).parameters
    flags = {name: False for name in vars(experts) if name.startswith(("has_", "is_"))}
    flags |= {name: option.default for name, option in options.items() if name in vars(experts)}
    found = [n for n, usual in flags.items() if n not in _KNOWN_FLAGS and vars(experts)[n] != usual]
    # The suffixes are those of pruning and of weight_norm.
    ends = ("", "_orig", "_mask", "_g", "_v")
    known = {name + end for name in slots_of(experts) for end in ends}
    tensors = [name for name, _ in experts.named_parameters()]
    tensors += [n for n in experts._buffers if n not in experts._non_persistent_buffers_set]
    inside = ("parametrizations.", "post_expert_norm.")
    return found + [name for name in tensors if name not in known and not name.startswith(inside)]


class _Recognised(NamedTuple):
    handle: Handle
    attributes: list[str]  # Of the tensors.
    names: list[str]  # Of the numbers and flags,
    settings: tuple[Any, ...]  # and all else that the engine's config follows from.


def _settings(experts: nn.Module, names: list[str], down: Tensor) -> tuple[Any, ...]:
    gate = experts.__dict__.get("_apply_gate", type(experts)._apply_gate)
    functions = experts._modules.get("act_fn"), experts.__dict__.get("act_fn"), gate
    return tuple(down.shape), *functions, *map(experts.__dict__.get, names)


def recognise(experts: nn.Module) -> _Recognised:
    family, slots, down = type(experts).__name__, slots_of(experts), experts.down_proj
    names = [n for n, v in vars(experts).items() if isinstance(v, int | float) and n != "training"]
    settings = _settings(experts, names, down)
    old = vars(experts).get("_moekit")
    if old is not None and (old.names, old.settings) == (names, settings):
        return old
    if others := _unknown(experts):
        raise ValueError(
            f"moekit cannot run {family}, which also has {', '.join(others)}: "
            "use another experts_implementation"
        )
    count, d_model, hidden = down.shape
    if experts.is_transposed:
        d_model, hidden = hidden, d_model
    options = _activation.recognise(experts, hidden)
    if options is None:
        raise ValueError(
            f"moekit cannot run {family}: its act_fn or _apply_gate is not a function it has"
        )
    config = {
        "d_model": d_model,
        "router": {"top_k": 1},  # Never used: the model routes.
        "experts": {"count": count, "hidden": hidden, "bias": experts.has_bias} | options,
        "backend": {"threads": torch.get_num_threads()},
    }
    if isinstance(down, PackedTensor) and down.engine.config["experts"] != config["experts"]:
        raise ValueError(f"{family}'s activation has changed since accelerate: change it before")
    same = old is not None and old.handle.engine.load.choices == count
    load = old.handle.engine.load if old is not None and same else LoadCounter(count)
    handle = Handle(Engine(config, list(slots.values()), load, None))
    experts._moekit = _Recognised(handle, list(slots), names, settings)
    return experts._moekit


def _tensors(experts: nn.Module) -> tuple[Handle, list[Tensor]]:
    if "_moekit" in experts.__dict__:
        known = experts._moekit
        held = experts._parameters  # Several times as fast as getattr.
        tensors = [held[a] if a in held else getattr(experts, a) for a in known.attributes]
        if known.settings == _settings(experts, known.names, tensors[0]):
            return known.handle, tensors
    # Looked up here, since merely importing the compiler takes seconds.
    (torch.compiler.disable(recognise) if torch.compiler.is_compiling() else recognise)(experts)
    known = experts._moekit
    return known.handle, [getattr(experts, attribute) for attribute in known.attributes]


def _with_adapters(
    experts: nn.Module, handle: Tensor, adapters: Adapters, batch: Batch
) -> tuple[Tensor, list[Tensor]]:
    """The engine for those ranks, and the factors that it borrows besides."""
    ranks, factors = _adapted.factors_of(slots_of(experts), adapters)
    _ops.admit(handle, factors, batch)
    narrow = batch.x.is_cuda and (_ops.autocast_type(batch.x) or batch.x.dtype) == torch.bfloat16
    key = attached(handle), ranks, "bf16" if narrow else "f32"
    if vars(experts).get("_moekit_adapted", (None,))[0] != key:
        experts._moekit_adapted = key, Handle(_adapted.adapt(*key))
    return experts._moekit_adapted[1].tensor, factors


def _run(
    experts: nn.Module, x: Tensor, ids: Tensor, gates: Tensor, adapters: Adapters | None
) -> Tensor:
    if ids.ndim != 2 or ids.shape != gates.shape or ids.dtype.is_floating_point:
        raise ValueError("the experts' ids, which are integers, and weights must both be [T, K]")
    if not ids.device == gates.device == x.device:
        raise ValueError(f"the experts' ids and weights must be on {x.device}, like their input")
    handle, tensors = _tensors(experts)
    batch, weights = Batch(readable(x), readable(gates), ids), "packed"
    engine, tensors = _ops.admit(handle.tensor, tensors, batch)
    if tensors:
        weights = "bf16" if _ops.autocast_type(x) == torch.bfloat16 else format_of(tensors[0])
    if adapters:
        choose = _with_adapters
        if torch.compiler.is_compiling():
            choose = torch.compiler.disable(choose)
        engine, factors = choose(experts, engine, adapters, batch)
        tensors = tensors + factors
    y, _ = _ops.run(engine, weights, tensors, batch)
    return y if y.dtype == x.dtype else y.to(x.dtype)


def experts_forward(
    self: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    """`experts_implementation="moekit"`."""
    if not self.__dict__.get("has_post_expert_norm"):
        return _run(self, hidden_states, top_k_index, top_k_weights, adapters)
    # The norm comes before the weighted sum, so each choice runs as a token of its own.
    ids, gates = top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)
    x = hidden_states.repeat_interleave(top_k_index.shape[-1], 0)
    rows = _run(self, x, ids, torch.ones_like(gates), adapters)
    valid = ids.clamp(0, self._moekit.handle.engine.load.choices - 1)
    rows = self._apply_post_expert_norm(rows, valid[:, 0]) * gates.masked_fill(valid != ids, 0)
    return rows.unflatten(0, top_k_index.shape).sum(1).to(hidden_states.dtype)
