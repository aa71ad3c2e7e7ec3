"""Drops a transformers model's least salient experts."""

import operator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from moekit.torch import _packed
from moekit.torch._blocks import (
    Block,
    blocks_of,
    current_call,
    module_of,
    routing_arguments,
    watch_calls,
)
from moekit.torch._data import batches_of, evaluating
from moekit.torch._experts import is_experts, recognise, slots_of
from moekit.torch._packed import PackedEngine, PackedTensor
from moekit.torch._published import groups_of, router_tensors, sample, tensor_at
from moekit.torch._routers import GATE, replace_setting, settings_of

_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CRITERIA = ("saliency", "load")


class _Meter:
    """Runs each of a token's choices as a token of its own, to see each expert's output."""

    def __init__(self, count: int) -> None:
        self.scores = {
            by: torch.zeros(count, dtype=torch.float64, device="cpu") for by in _CRITERIA
        }

    def split(self, experts: nn.Module, arguments: Any, keywords: Any) -> Any:
        x, ids, weights = routing_arguments(experts, arguments, keywords)
        self._ids, self._mask = ids, current_call(x).mask
        return (
            x.repeat_interleave(ids.shape[1], 0),
            ids.reshape(-1, 1),
            weights.reshape(-1, 1),
        ), {}

    def join(self, experts: nn.Module, arguments: Any, rows: Tensor) -> Tensor:
        each = rows.unflatten(0, self._ids.shape).float()
        sums, norms = each.sum(1), each.norm(dim=-1)
        if self._ids.shape[1] > 1:  # Or a few tokens with huge outputs would decide.
            norms /= sums.norm(dim=-1, keepdim=True).clamp(min=1e-20)
        real = slice(None) if self._mask is None else self._mask.flatten().to(rows.device)
        ids = self._ids[real].flatten().cpu()
        self.scores["load"] += ids.bincount(minlength=len(self.scores["load"]))
        self.scores["saliency"].index_add_(0, ids, norms[real].flatten().double().cpu() ** 2)
        return sums.to(rows.dtype)


def _expert_paths(block: Block) -> list[str]:
    """The experts' tensors that have an entry for each, such as their norms' weights."""
    count, tensors = len(block.experts.down_proj), block.experts.named_parameters("experts")
    return [path for path, tensor in tensors if tensor.ndim > 1 and len(tensor) == count]


def _router_paths(block: Block) -> dict[str, int]:
    """The router's tensors that have an entry for each expert, and their axis of experts."""
    paths = router_tensors(block)
    weight = paths.pop("router.weight")
    axes = {weight: 0} | dict.fromkeys(paths.values(), -1)
    bias = weight.removesuffix("weight") + "bias"
    return axes | {path: 0 for path, _ in block.module.named_parameters() if path == bias}


def _check(block: Block, keep: int) -> int:
    """Returns the number of experts."""

    def refusal(reason: str) -> ValueError:
        return ValueError(f"cannot prune {block.name}: {reason}")

    if not is_experts(block.experts):
        raise refusal("they are not stacked as transformers stacks them, or have an adapter")
    if GATE in block.router._modules:
        raise refusal("its router has been replaced; prune first")
    seen, count = sample(block), len(block.experts.down_proj)
    if seen is None or seen.logits.shape[1] != count or "router.table" in router_tensors(block):
        raise refusal("its router does not choose by one logit for each expert")
    held = dict(block.module.named_parameters()) | dict(block.module.named_buffers())
    for path in (*_router_paths(block), *(f"experts.{name}" for name in slots_of(block.experts))):
        tensor: Any = held.get(path)
        if isinstance(tensor, PackedTensor) and path.startswith("experts."):
            if getattr(tensor.engine, "cache", None) is not None:
                raise refusal("they are paged; load the model without `memory`")
        elif type(tensor) not in (nn.Parameter, Tensor) or tensor.is_meta:
            raise refusal(f"{path} is offloaded, parametrised, sharded or quantised")
    top_k, (groups, kept_groups) = seen.ids.shape[1], groups_of(block)
    # A group may be scored by its best two.
    size = max(-(-top_k // kept_groups), 2 if groups > 1 else 1)
    if not size * groups <= keep <= count or keep % groups:
        multiple = f", and a multiple of the {groups} groups" if groups > 1 else ""
        raise ValueError(f"keep is {keep}, but must be from {size * groups} to {count}{multiple}")
    return count


def _measure(model: nn.Module, blocks: list[Block], count: int, data: Any) -> list[_Meter]:
    batches, meters = batches_of(data, model), [_Meter(count) for _ in blocks]
    with ExitStack() as hooks, evaluating(model):
        for handle in watch_calls(model, blocks):
            hooks.enter_context(handle)
        for block, meter in zip(blocks, meters, strict=True):
            experts = block.experts
            hooks.enter_context(experts.register_forward_pre_hook(meter.split, with_kwargs=True))
            hooks.enter_context(experts.register_forward_hook(meter.join, prepend=True))
        for ids, mask in batches:
            # Without the head, whose logits would be large and unused.
            getattr(model, "base_model", model)(input_ids=ids, attention_mask=mask, use_cache=False)
    for block, meter in zip(blocks, meters, strict=True):
        if not (meter.scores["load"].any() and meter.scores["saliency"].isfinite().all()):
            raise ValueError(f"data gives {block.name} no token, or outputs that are not finite")
    return meters


def _best(scores: Tensor, groups: int, keep: int) -> Tensor:
    """As many of each group, in their old order."""
    by_group = scores.view(groups, -1)
    best = by_group.argsort(dim=1, descending=True, stable=True)[:, : keep // groups]
    return (
        (best + torch.arange(groups, device="cpu")[:, None] * by_group.shape[1])
        .flatten()
        .sort()
        .values
    )


def _select(undo: ExitStack | None, block: Block, path: str, axis: int, kept: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    module, old = block.module.get_submodule(owner), tensor_at(block, path)
    new = old.detach().index_select(axis, kept.to(old.device))
    setattr(
        module, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    )
    if undo is not None:
        undo.callback(setattr, module, name, old)


def _select_packed(experts: nn.Module, kept: Tensor) -> None:
    """Keeps the experts' words, so nothing is rounded again."""
    old = {name: getattr(experts, name) for name in recognise(experts).attributes}
    engine = experts.down_proj.engine
    words = {}
    for slot, tensor in zip(engine.slots, old.values(), strict=True):
        words[slot.name] = engine.layer.read(slot.name, True).take(
            kept, 0 if tensor.ndim == 3 else 1
        )
    for name, tensor in old.items():
        empty = torch.empty(len(kept), *tensor.shape[1:], dtype=tensor.dtype, device="meta")
        setattr(experts, name, nn.Parameter(empty, False))
    engine = PackedEngine(recognise(experts).handle.engine, engine.weights, words, engine._gpu)
    for position, (name, tensor) in enumerate(old.items()):
        fields = getattr(experts, name).shape, tensor.dtype, tensor.device
        setattr(experts, name, _packed._stand_in(engine, position, *fields, True))
    if hasattr(experts, "resident"):
        experts.resident = engine.resident


def prune(given: object, keep: int, data: Any, by: str) -> None:
    model, keep = module_of(given), operator.index(keep)
    if by not in _CRITERIA:
        raise ValueError(f'by is {by!r}, but must be "saliency" or "load"')
    blocks = blocks_of(model)
    count, *others = {_check(block, keep) for block in blocks}
    if others:
        raise ValueError("cannot prune layers with different numbers of experts")
    meters = _measure(model, blocks, count, data)
    kept = [_best(m.scores[by], groups_of(b)[0], keep) for b, m in zip(blocks, meters, strict=True)]
    with ExitStack() as undo:
        replace_setting(undo, settings_of(model), _COUNT_KEYS, count, keep)
        for block, experts in zip(blocks, kept, strict=True):
            replace_setting(undo, (block.module, block.router), _COUNT_KEYS, count, keep)
            for path, axis in _router_paths(block).items():
                _select(undo, block, path, axis, experts)
            try:
                seen = sample(block)
            except RuntimeError:
                seen = None
            if seen is None or seen.logits.shape[1] != keep:
                raise ValueError(f"cannot prune {block.name}: its router fails with fewer experts")
        undo.pop_all()
    # Each layer's old weights are freed before the next's are copied.
    for block, experts in zip(blocks, kept, strict=True):
        paths = _expert_paths(block)
        replace_setting(ExitStack(), [block.experts], _COUNT_KEYS, count, keep)
        if isinstance(block.experts.down_proj, PackedTensor):
            _select_packed(block.experts, experts)
        for path in paths:
            if not isinstance(tensor_at(block, path), PackedTensor):
                _select(None, block, path, 0, experts)
    model.kept_experts = {b.name: k.tolist() for b, k in zip(blocks, kept, strict=True)}
