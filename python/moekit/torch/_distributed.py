"""The steps of training that must know which parameters differ from rank to rank.

All ranks call each function together.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moekit.torch._module import MoE
from moekit.torch._ranks import Division


def _layers(model: nn.Module) -> dict[str, tuple[MoE, Division]]:
    return {
        name: (module, module._division)
        for name, module in model.named_modules()
        if isinstance(module, MoE) and module._division is not None
    }


def _divided(model: nn.Module) -> dict[Tensor, Division]:
    return {
        layer.get_parameter(name): division
        for layer, division in _layers(model).values()
        for name in division.names
    }


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)`, on the process group of its MoE layers.

    It leaves those layers alone, and their gradients become means over the ranks, like its own.
    """
    if options.get("find_unused_parameters"):
        raise ValueError(
            "data_parallel cannot take find_unused_parameters: ranks that use different "
            "parameters would reach its sums and the layers' exchanges in different orders"
        )
    layers = _layers(model)
    groups = {division.transport.group for _, division in layers.values()}
    if options.get("process_group") is not None:
        groups.add(options["process_group"])
    if len(groups) != 1:
        raise ValueError("data_parallel needs MoE layers that are all on its one process_group")
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, (layer, division) in layers.items():
        ignored |= {name for name, _ in layer.named_parameters(prefix)}
        ignored |= {name for name, _ in layer.named_buffers(prefix)}
        layer._engine.replicas = division.transport.ranks
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return DistributedDataParallel(model, **options | {"process_group": groups.pop()})


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, with the experts of all ranks in the 2-norm."""
    divided = _divided(model)
    squares = 0.0
    for parameter in model.parameters():
        if parameter.grad is None:
            continue
        square = float(torch.linalg.vector_norm(parameter.grad, dtype=torch.float32)) ** 2
        if parameter in divided:
            square = sum(map(float, divided[parameter].collect("clipping", repr(square))))
        squares += square
    norm = torch.tensor(squares).sqrt()
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def _convert(
    model: nn.Module,
    optimizer: Optimizer,
    saved: dict[str, Any],
    convert: Callable[[Division, str, Tensor], Tensor],
) -> dict[str, Any]:
    divided = _divided(model)
    states = dict(saved["state"])
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            if parameter in divided and index in states:
                states[index] = {
                    key: convert(divided[parameter], f"the optimizer's {key}", value)
                    if isinstance(value, Tensor) and value.ndim == parameter.ndim
                    else value
                    for key, value in states[index].items()
                }
    return saved | {"state": states}


def optimizer_state_dict(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The `optimizer.state_dict()` that one process would have."""
    return _convert(model, optimizer, optimizer.state_dict(), Division.gather)


def load_optimizer_state_dict(
    model: nn.Module, optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    """Loads this rank's part of such a state, whatever ranks it came from."""
    optimizer.load_state_dict(_convert(model, optimizer, state_dict, Division.select))
