"""The whole layer, router included, as an `nn.Module`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moekit import _core
from moekit._arrays import check_per_token
from moekit._config import PathLike
from moekit._layer import MoELayer, Routing, shaped_routing
from moekit.torch import _ops
from moekit.torch._base import Group, LayerModule, Stored, autocast, open_source
from moekit.torch._divided import Whole, as_part
from moekit.torch._engine import Batch, attached
from moekit.torch._packed import PackedTensor
from moekit.torch._ranks import Division
from moekit.torch._slot import readable

_Group = Group  # The name in earlier pickles.
type Integers = Tensor | np.ndarray | Sequence[Any]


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


def _batch(
    x: Tensor,
    mask: Tensor | None,
    token_ids: Tensor | None,
    seed: Tensor | None,
    replay: Integers | None,
    offsets: Integers | None,
    state: Tensor | None,
) -> Batch:
    for name, tensor in ("mask", mask), ("token_ids", token_ids):
        if tensor is not None:
            check_per_token(name, tuple(tensor.shape), tuple(x.shape))
            if tensor.is_floating_point():  # A mask may be additive, with 0 for a token.
                raise TypeError(f"{name} holds {tensor.dtype}, not booleans or integers")
    near = [None if v is None else torch.as_tensor(v, device="cpu") for v in (replay, offsets)]
    if state is not None:  # Copies, as backward may run the pass again.
        near += [state.detach().to("cpu", torch.float32, copy=True).contiguous() for _ in range(2)]
    return Batch(readable(x), None, None, mask, token_ids, seed, *near)


def _state_target(state: Tensor | None, next_state: Tensor | None) -> Tensor | None:
    """Where a pass stores the router's state. A recomputation stores none."""
    if state is None:
        if next_state is not None:
            raise ValueError("next_state needs a state: start from new_state()")
        return None
    if next_state is not None and next_state.shape != state.shape:
        raise ValueError(
            f"next_state is {list(next_state.shape)}, but state is {list(state.shape)}"
        )
    target = state if next_state is None else next_state
    if torch._C._current_graph_task_id() == -1:
        return target
    if target is state and state.numel() > 0:
        raise RuntimeError(
            "activation checkpointing needs the state as it was before the pass: "
            "give a separate next_state"
        )
    return None


class MoE(LayerModule):
    """A Mixture-of-Experts layer with ordinary parameters, from a config or an MoELayer.

    A config's initial weights follow `torch.manual_seed`. The arguments `*_loss` weigh the
    auxiliary losses. Call `update_router` after each optimizer step. With `frozen`, it starts as
    after `freeze`, in the format that its source has.

    With a `process_group`, each of its ranks holds some of the experts, placed by `expert_load`
    if that is given. All must then make the same calls, `backward` and `state_dict` included.
    Gradients are those of the sum of their losses.
    """

    _state_size = 0

    def __init__(
        self,
        config: Mapping[str, Any] | PathLike | MoELayer | Stored,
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
        source, settings = open_source(config, frozen, division)
        if division is not None:
            division.describe(source)
            self.register_state_dict_post_hook(_gather_experts)
            self.register_load_state_dict_pre_hook(_select_experts)
            self.register_load_state_dict_post_hook(_mark_parts)
        self._losses = [float(balance_loss), float(sequence_balance_loss), float(z_loss)]
        self._has_losses = any(self._losses) or source.has_router_loss()
        self._state_size = source.router_traits()["state_size"]
        self._replicas: dist.ProcessGroup | None = None  # DistributedDataParallel's.
        self._adopt(source, settings, "", frozen, division)
        _mark_parts(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replicas": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        _mark_parts(super()._apply(fn, recurse))
        return self

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        token_ids: Tensor | None = None,
        *,
        replay: Integers | None = None,
        sequence_offsets: Integers | None = None,
        state: Tensor | None = None,
        next_state: Tensor | None = None,
        return_auxiliary_loss: bool = False,
    ) -> Any:
        """The output for `x`, [..., d_model], or a pair of that and the auxiliary loss.

        `mask` is 0 for padding. Some routers need `token_ids`. `replay` has the ids to take
        instead of choosing, [..., K]. `sequence_offsets` says where each sequence starts, and then
        the number of tokens. `state`, from `new_state`, is updated, unless `next_state` is given to
        take the result.
        """
        if state is not None and torch.compiler.is_compiling():
            # The operator does not declare that it writes the state.
            arguments = {
                "replay": replay,
                "sequence_offsets": sequence_offsets,
                "state": state,
                "next_state": next_state,
            }
            return torch.compiler.disable(MoE.forward)(
                self, x, mask, token_ids, **arguments, return_auxiliary_loss=return_auxiliary_loss
            )
        try:
            trains = self.training and self._has_losses
            if trains and not return_auxiliary_loss and torch.is_grad_enabled():
                raise ValueError(
                    "this layer or its router has auxiliary losses: call it with "
                    "return_auxiliary_loss=True, and add the second result to your loss"
                )
            x = autocast(x)
            # From PyTorch's generator, which checkpointing rewinds for the recomputation.
            seed = torch.randint(2**62, (), device="cpu") if self.training else None
            batch = _batch(x, mask, token_ids, seed, replay, sequence_offsets, state)
            next_state = _state_target(state, next_state)
            admitted = self._admit(batch)
        except Exception as error:
            self._handle.engine.tell_other_ranks(error)
            raise
        losses = self._losses if return_auxiliary_loss and self._has_losses else None
        y, loss = _ops.run(*admitted, losses)
        if next_state is not None and batch.next_state is not None:
            next_state.copy_(batch.next_state)
        if y.dtype != x.dtype:
            y = y.to(x.dtype)
        if not return_auxiliary_loss:
            return y
        if (replicas := self._handle.engine.replicas) > 1:
            # A rank's loss is its part of the whole batch's, and the ranks' losses get averaged.
            loss = loss * replicas
        return y, loss if isinstance(loss, Tensor) else y.new_full((), loss, dtype=torch.float32)

    def route(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        token_ids: Tensor | None = None,
        *,
        sequence_offsets: Integers | None = None,
        state: Tensor | None = None,
    ) -> Routing:
        """The routing that evaluation would use, as NumPy arrays. It does not change `state`."""
        batch = _batch(autocast(x), mask, token_ids, None, None, sequence_offsets, state)
        handle, *admitted = self._admit(batch)
        return shaped_routing(attached(handle).route(*admitted), tuple(x.shape[:-1]))

    def new_state(self, sequences: int = 1) -> Tensor:
        """The router's state at the start of that many sequences, with a row for each."""
        return torch.zeros(sequences, self._state_size, dtype=torch.float32, device="cpu")

    @property
    def last_routing(self) -> Routing:
        """Of the latest pass, [T, K], as NumPy arrays."""
        if (routed := self._handle.engine.load.last_routing) is None:
            raise RuntimeError(
                "there is no last_routing before the first pass, or after one on a GPU, which does "
                "not wait for it: use route()"
            )
        return Routing(*routed.table())

    def update_router(self, process_group: "dist.ProcessGroup | None" = None) -> float:
        """Updates the router's bias from the load since the last call, and returns the largest
        load over the mean load.

        Replicas of a layer call it together, and sum their loads. `process_group` names them, if
        they are not those of DistributedDataParallel or FSDP2.
        """
        engine, groups = self._handle.engine, self._replica_groups(process_group)
        names = {slot.name for slot in engine.slots if slot.name.startswith("router.")}
        buffers = {name: b for name, b in self.named_buffers() if name in names}
        for buffer in buffers.values():
            if buffer.dtype != torch.float32:  # FSDP's mixed precision casts it behind our back.
                buffer.data = buffer.float()
        return engine.load.update_router(engine.config_text("f32"), buffers, groups)

    def _replica_groups(self, given: "dist.ProcessGroup | None") -> "list[dist.ProcessGroup]":
        if self._division is not None:  # Its passes count the load of all ranks.
            return []
        if group := given or self._replicas:
            return [group]
        for module in self.modules():
            if isinstance(module, Group) and module.mesh is not None:
                return module.mesh.get_all_groups()
        if any(hasattr(parameter, "_fsdp_flattened") for parameter in self.parameters()):
            raise ValueError("under FSDP 1, give update_router the replicas' process_group")
        return []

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
    def held_experts(self) -> list[int]:
        """The experts whose weights this rank's parameters hold, in their order."""
        if self._division is None:
            return list(range(self._handle.engine.config["experts"]["count"]))
        return list(self._division.held)

    @property
    def window_load(self) -> _core.Load:
        """Of the training passes since the last `update_router`."""
        return _core.Load(self._handle.engine.load.of("window").tolist())

    def extra_repr(self) -> str:
        config = self._handle.engine.config
        router, experts = config["router"], config["experts"]
        return (
            f"d_model={config['d_model']}, router={router['type']}, top_k={router['top_k']}, "
            f"experts={experts['count']}, hidden={experts['hidden']}"
        )
