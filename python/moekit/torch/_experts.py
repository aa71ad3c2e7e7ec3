"""The routed experts of transformers' models: the modules of `use_experts_implementation`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moekit.torch import _activation, _cuda, _ops
from moekit.torch._engine import Engine, PackedEngine
from moekit.torch._slot import Slot, format_of, readable

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


def is_experts(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in _FLAGS)


def _slots(experts: nn.Module) -> dict[str, Slot]:
    """By the module's attribute."""
    slots = {}
    for matrix in ("gate_up" if experts.has_gate else "up", "down"):
        interleaved = matrix == "gate_up" and not experts.is_concatenated
        slots[f"{matrix}_proj"] = Slot(f"experts.{matrix}", experts.is_transposed, interleaved)
        if experts.has_bias:
            slots[f"{matrix}_proj_bias"] = Slot(f"experts.{matrix}_bias", False, interleaved)
    return slots


def new_engine[E: Engine](experts: nn.Module, kind: type[E]) -> tuple[E, list[str]]:
    """An engine with no weights yet, and the attributes that hold them."""
    family = type(experts).__name__
    slots = _slots(experts)
    held = [name for name in experts.state_dict() if not name.startswith("parametrizations.")]
    if others := sorted(set(held) - set(slots)):
        raise ValueError(f"moekit cannot run {family}, which also has {', '.join(others)}")
    for name in slots:
        format_of(getattr(experts, name))
    down = experts.down_proj.mT if experts.is_transposed else experts.down_proj
    count, d_model, hidden = down.shape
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
    return kind(config, list(slots.values()), count), list(slots)


def _run(
    engine: Engine,
    weights: str | None,
    tensors: list[Tensor],
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
) -> Tensor:
    if ids.dtype != torch.int64:
        ids = ids.long()
    y, _ = _ops.run(engine, weights, tensors, readable(x), ids=ids, gates=readable(gates))
    return y if y.dtype == x.dtype else y.to(x.dtype)


def experts_forward(
    self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """`experts_implementation="moekit"`. The module keeps its parameters, and we a packed copy."""
    if "_moekit" not in self.__dict__:
        # Looked up here, since merely importing the compiler takes seconds.
        (torch.compiler.disable(engine_of) if torch.compiler.is_compiling() else engine_of)(self)
    engine, attributes = self._moekit
    tensors = [getattr(self, attribute) for attribute in attributes]
    autocast = _ops.autocast_type(hidden_states) == torch.bfloat16
    weights = "bf16" if autocast else format_of(tensors[0])
    return _run(engine, weights, tensors, hidden_states, top_k_index, top_k_weights)


def engine_of(experts: nn.Module) -> tuple[Engine, list[str]]:
    if "_moekit" not in vars(experts):
        experts._moekit = new_engine(experts, Engine)
    return experts._moekit


class PackedExperts(nn.Module):
    """Frozen experts that hold only packed weights. Their state dict is that of the original."""

    def __init__(
        self, experts: nn.Module, engine: PackedEngine, attributes: list[str], weights: str | None
    ) -> None:
        super().__init__()
        tensors = [getattr(experts, attribute) for attribute in attributes]
        self.weights = weights or format_of(tensors[0])
        self.num_experts = len(tensors[0])
        engine.pack(tensors, self.weights)
        self._engine = engine
        self._shapes = {name: t.shape for name, t in zip(attributes, tensors, strict=True)}
        # Follows the model's casts, and so gives the state dict's type.
        self.register_buffer("_like", tensors[0].new_empty(0), persistent=False)
        self.train(experts.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _run(self._engine, None, [], hidden_states, top_k_index, top_k_weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._engine.move(_cuda.gpu_of(self._like))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._engine.move(_cuda.gpu_of(self._like))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for attribute, slot in zip(self._shapes, self._engine.slots, strict=True):
            destination[prefix + attribute] = slot.from_core(self._read(slot).to(self._like))

    def _read(self, slot: Slot) -> Tensor:
        layer = self._engine.layer()
        if self._like.dtype != torch.bfloat16 or slot.name.endswith("_bias"):
            return torch.from_numpy(layer.read(slot.name, False))
        if self.weights != "bf16":
            return torch.from_numpy(layer.read_bfloat16(slot.name)).view(torch.bfloat16)
        shape, _ = layer.specs()[slot.name]  # An odd row is padded.
        return torch.from_numpy(layer.read(slot.name, True)).view(torch.bfloat16)[..., : shape[-1]]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + attribute for attribute in self._shapes]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        for key, shape, slot in zip(keys, self._shapes.values(), self._engine.slots, strict=True):
            if key not in state_dict:
                missing_keys.append(key)
            elif state_dict[key].shape != shape:
                error_msgs.append(
                    f"{key} is {list(state_dict[key].shape)}, but must be {list(shape)}"
                )
            else:
                values = slot.to_core(state_dict[key])
                self._engine.layer().write(slot.name, values, torch.get_num_threads())

    def extra_repr(self) -> str:
        return f"experts={self.num_experts}, weights={self.weights}"
