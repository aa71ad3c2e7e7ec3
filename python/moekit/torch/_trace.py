"""Records each token's experts and weights."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from moekit._layer import Routing
from moekit.torch._bank import Experts
from moekit.torch._blocks import (
    ModelCall,
    current_call,
    find_blocks,
    is_recomputation,
    module_of,
    routing_arguments,
    watch_calls,
)
from moekit.torch._module import MoE
from moekit.torch._published import router_tensors, tensor_at


def _sorted(call: ModelCall, ids: Tensor, weights: Tensor, choices: int) -> Routing:
    shape = (*call.shape, ids.shape[-1])
    ids, weights = ids.reshape(shape), weights.detach().float().reshape(shape)
    used = (ids >= 0) & (ids < choices) & (weights != 0)
    if call.mask is not None:
        used &= call.mask[..., None].to(used.device)
    order = weights.masked_fill(~used, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    ids, weights = (t.masked_fill(~used, v).gather(-1, order) for t, v in ((ids, -1), (weights, 0)))
    return Routing(ids.int().cpu().numpy(), weights.cpu().numpy(), 0)


class RoutingTrace(Mapping[str, Routing]):
    """The routing of all tokens so far, [T, K], by the name of each layer's experts.

    `passes[name]` has that of each pass, [B, S, K], and `choices[name]` the number of experts.
    Padding has no experts, and a recomputation is left out.
    """

    def __init__(self, given: object) -> None:
        model = module_of(given)
        blocks = find_blocks(model)
        self.choices: dict[str, int] = {}
        modules = {block.name: block.experts for block in blocks}
        for block in blocks:
            self.choices[block.name] = len(tensor_at(block, router_tensors(block)["router.weight"]))
        for name, module in model.named_modules():
            if isinstance(module, MoE | Experts):
                modules[name], self.choices[name] = module, module._handle.engine.load.choices
        if not modules:
            raise ValueError(f"{type(model).__name__} has no MoE layer")
        self.passes: dict[str, list[Routing]] = {name: [] for name in modules}
        self._handles = watch_calls(model, blocks) + [
            module.register_forward_hook(functools.partial(self._record, name), with_kwargs=True)
            for name, module in modules.items()
        ]

    def _record(
        self, name: str, module: nn.Module, arguments: Any, keywords: Any, output: Any
    ) -> None:
        if is_recomputation():
            return
        if isinstance(module, MoE):
            tokens = (output[0] if isinstance(output, tuple) else output).shape[:-1]
            ids, weights, dropped = module.last_routing
            shape = (*tokens, ids.shape[-1])
            routing = Routing(ids.reshape(shape), weights.reshape(shape), dropped)
        else:
            x, ids, weights = routing_arguments(module, arguments, keywords)
            routing = _sorted(current_call(x), ids, weights, self.choices[name])
        self.passes[name].append(routing)

    def close(self) -> None:
        """Stops recording. What was recorded stays."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Routing:
        passes = self.passes[name]
        width = max((routing.ids.shape[-1] for routing in passes), default=0)

        def joined(field: str, unused: int, dtype: type) -> Any:
            rows = [
                getattr(routing, field).reshape(-1, routing.ids.shape[-1]) for routing in passes
            ]
            rows = [
                np.pad(r, ((0, 0), (0, width - r.shape[1])), constant_values=unused) for r in rows
            ]
            return np.concatenate([np.empty((0, width), dtype), *rows])

        dropped = sum(routing.dropped for routing in passes)
        return Routing(joined("ids", -1, np.int32), joined("weights", 0, np.float32), dropped)

    def __iter__(self) -> Iterator[str]:
        return iter(self.passes)

    def __len__(self) -> int:
        return len(self.passes)
