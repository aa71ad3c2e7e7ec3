"""The steps of training that must know which parameters differ from rank to rank.

All ranks call each function together.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moekit.torch._divided import PartParameter, as_part
from moekit.torch._module import MoE
from moekit.torch._packed import PackedTensor
from moekit.torch._ranks import Division


def _check_options(options: Any, *_: object) -> None:
    """A dict, or the wrapper that holds them."""
    if getattr(options, "__dict__", options).get("find_unused_parameters"):
        raise ValueError(
            "divided experts cannot take find_unused_parameters: ranks that use different "
            "parameters would reach its sums and the layers' exchanges in different orders"
        )


@register_module_module_registration_hook
def _on_wrapping(wrapper: nn.Module, name: str, model: nn.Module) -> None:
    """Runs when DistributedDataParallel takes its model, before it copies rank 0's weights."""
    if not isinstance(wrapper, DistributedDataParallel) or name != "module":
        return
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    layers = {prefix: m for prefix, m in model.named_modules() if isinstance(m, MoE)}
    divided = {prefix: m for prefix, m in layers.items() if m._division is not None}
    groups = [m._division.group for m in divided.values() if m._division is not None]
    if any(dist.get_process_group_ranks(group) != ranks for group in groups) or (
        not divided and any(isinstance(p, PartParameter) for p in model.parameters())
    ):
        raise ValueError(
            "DistributedDataParallel must wrap whole MoE layers, on their process_group's ranks"
        )
    tensors = [*model.named_parameters(), *model.named_buffers()]
    wrapper.parameters_to_ignore |= {key for key, t in tensors if isinstance(t, PackedTensor)}
    for layer in layers.values():
        layer._replicas = wrapper.process_group
    for prefix, layer in divided.items():
        # The core sums these itself. The router stays, as the wrapper needs some parameter.
        tensors = [*layer.named_parameters(prefix), *layer.named_buffers(prefix)]
        kept = next(layer.router.parameters())
        wrapper.parameters_to_ignore |= {key for key, t in tensors if t is not kept}
        layer._handle.engine.replicas = len(ranks)
    if divided:
        wrapper.register_forward_pre_hook(_check_options)


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)`, by default on the group of its MoE layers."""
    _check_options(options)
    for layer in model.modules():
        if isinstance(layer, MoE) and layer._division is not None:
            options["process_group"] = options.get("process_group") or layer._division.group
    return DistributedDataParallel(model, **options)


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for all of a model's parameters."""
    return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def _convert(
    optimizer: Optimizer,
    saved: dict[str, Any],
    convert: Callable[[Division, str, Tensor], Tensor],
) -> dict[str, Any]:
    states = dict(saved["state"])
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            if isinstance(parameter, PartParameter) and index in states:
                states[index] = {
                    key: convert(parameter.division, f"the optimizer's {key}", value)
                    if isinstance(value, Tensor) and value.ndim == parameter.ndim
                    else value
                    for key, value in states[index].items()
                }
    return saved | {"state": states}


def optimizer_state_dict(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The `optimizer.state_dict()` that one process would have."""
    return _convert(optimizer, optimizer.state_dict(), Division.gather)


def load_optimizer_state_dict(
    model: nn.Module, optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    """Loads this rank's part of such a state, whatever ranks it came from."""

    def select(division: Division, name: str, whole: Tensor) -> Tensor:
        return as_part(division.select(name, whole), division)

    optimizer.load_state_dict(_convert(optimizer, state_dict, select))
