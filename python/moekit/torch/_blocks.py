"""Finds the MoE blocks of a transformers model, and what its current call was given."""

import inspect
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moekit.torch._base import LayerModule

# Where a cache of keys and values carries the routers' states, by the name of their experts.
STATES = "moekit_router_states"


class Block(NamedTuple):
    name: str  # Of its experts, as in `expert_load`.
    module: nn.Module
    router_attribute: str

    @property
    def router(self) -> nn.Module:
        """It returns logits, weights and ids."""
        return self.module.get_submodule(self.router_attribute)

    @property
    def experts(self) -> nn.Module:
        return self.module.get_submodule("experts")


def module_of(model: object) -> nn.Module:
    module = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a PyTorch module or a pipeline, but got {type(model).__name__}")
    return module


def find_blocks(model: nn.Module) -> list[Block]:
    blocks = []
    for name, module in model.named_modules():
        routers = [key for key in ("router", "gate") if module._modules.get(key) is not None]
        experts = module._modules.get("experts")
        stacked = not isinstance(experts, nn.ModuleList | nn.ModuleDict | None)
        if routers and stacked and not isinstance(module, LayerModule):
            blocks.append(Block(f"{name}.experts".lstrip("."), module, routers[0]))
    return blocks


def blocks_of(model: nn.Module) -> list[Block]:
    if not (blocks := find_blocks(model)):
        raise ValueError(f"{type(model).__name__} has no block with a router and stacked experts")
    return blocks


def is_recomputation() -> bool:
    """A forward pass inside a backward pass repeats an earlier one."""
    return torch._C._current_graph_task_id() != -1


def routing_arguments(
    experts: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Tensor, ...]:
    """The input, the ids and the weights in a call of an experts module."""
    if not keywords:
        return arguments
    return inspect.signature(experts.forward).bind(*arguments, **keywords).args


@dataclass
class ModelCall:
    """A block is given only rows of hidden states. This is what the model knew of them."""

    shape: tuple[int, ...]  # Of the tokens.
    mask: Tensor | None = None
    token_ids: Tensor | None = None
    states: dict[str, Tensor] | None = None
    model: nn.Module | None = None


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[ModelCall] = []


_calls = _Calls()


def current_call(x: Tensor) -> ModelCall:
    """For a block's input. A block that gets only some of the tokens learns nothing of them."""
    if _calls.stack and torch.Size(_calls.stack[-1].shape).numel() == x.shape[:-1].numel():
        return _calls.stack[-1]
    return ModelCall(tuple(x.shape[:-1]))


def caches_in(values: Any) -> dict[Any, Any]:
    """Those among a model's arguments or results, whose names differ by family and version."""
    if not isinstance(values, Mapping):
        values = dict(enumerate(values)) if isinstance(values, tuple) else {}
    return {key: value for key, value in values.items() if hasattr(value, "get_seq_length")}


def _enter(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if _calls.stack and _calls.stack[-1].model is model:
        return
    given: Any = keywords
    if arguments:
        given = dict(zip(inspect.signature(model.forward).parameters, arguments, strict=False))
        given |= keywords
    ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
    if ids is None and embeddings is None:
        return
    shape = tuple(embeddings.shape[:-1] if ids is None else ids.shape)
    mask, cache = given.get("attention_mask"), next(iter(caches_in(given).values()), None)
    # It also covers the tokens in the cache. Any other form is one for the attention alone.
    plain = isinstance(mask, Tensor) and mask.ndim == 2 == len(shape) and mask.shape[1] >= shape[1]
    mask = mask[:, mask.shape[1] - shape[1] :] != 0 if plain else None
    states = dict(getattr(cache, STATES, {}))
    if states and cache is not None and cache.get_seq_length() == 0:
        states = {}
    _calls.stack.append(ModelCall(shape, mask, ids, states, model))


def _leave(model: nn.Module, _: object, output: Any) -> None:
    if not (_calls.stack and _calls.stack[-1].model is model):
        return
    if states := _calls.stack.pop().states:
        for cache in caches_in(output).values():
            setattr(cache, STATES, states)


def watch_calls(model: nn.Module, blocks: Iterable[Block]) -> list[RemovableHandle]:
    """Makes `current_call` work, through the innermost model around each block."""
    owners = {}
    for block in blocks:
        path = block.name.split(".")
        for length in reversed(range(len(path))):
            module = model.get_submodule(".".join(path[:length]))
            if "inputs_embeds" in inspect.signature(module.forward).parameters:
                owners[id(module)] = module
                break
    handles = [m.register_forward_pre_hook(_enter, with_kwargs=True) for m in owners.values()]
    return handles + [m.register_forward_hook(_leave, always_call=True) for m in owners.values()]


def reorder_states(cache: Any, beams: Tensor) -> Any:
    """A model's `_reorder_cache`, which beam search calls."""
    cache.reorder_cache(beams)
    states = getattr(cache, STATES, {})
    setattr(cache, STATES, {name: state[beams.cpu()] for name, state in states.items()})
    return cache
