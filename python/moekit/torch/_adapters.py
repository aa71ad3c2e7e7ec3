"""What PEFT's LoRA methods do on moekit's modules. `stock` is the method as PEFT has it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moekit import _core
from moekit.torch._experts import MATRICES, is_experts
from moekit.torch._packed import PackedTensor
from moekit.torch._slot import FLOAT_FORMATS

type _Method = Callable[..., Any]

# These subtract the adapter's first value from the weight under it.
_CHANGES_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


def _factors(wrapper: Any, adapter: str, used: Tensor | None) -> tuple[Tensor, Tensor]:
    """A as [E, r, inputs] and the scaled B as [E, outputs, r]. If only some experts are `used`,
    the others' B has no values."""
    a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    count, scale = wrapper.num_experts, wrapper.scaling[adapter]
    a = a.unflatten(0, (count, -1))
    # PEFT's B is [outputs, r, E], in which no two values of an expert lie together.
    if used is None:
        return a, b.t().contiguous().mul(scale).unflatten(0, (-1, count)).permute(1, 2, 0)
    turned = b.new_empty(count, a.shape[1], len(b))
    turned[used] = b.unflatten(1, (-1, count))[..., used].permute(2, 1, 0) * scale
    return a, turned.mT


def forward(wrapper: Any, stock: _Method, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    adapters = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]
    idle = wrapper.disable_adapters or wrapper.merged or not adapters
    if idle or "adapter_names" in kwargs or not is_experts(experts):
        return stock(wrapper, x, *args, **kwargs)
    # Early versions of PEFT took the outputs for the inputs.
    swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    if name not in MATRICES or swapped == experts.is_transposed:
        if isinstance(wrapper.get_param(), PackedTensor):
            raise ValueError(f"moekit cannot adapt the packed {name}: target only the matrices")
        return stock(wrapper, x, *args, **kwargs)
    used, count = None, wrapper.num_experts
    if args and x.is_cpu and not torch.is_grad_enabled() and 2 * args[0].numel() <= count:
        used = args[0].clamp(0, count - 1).unique()
    first, second = zip(*(_factors(wrapper, adapter, used) for adapter in adapters), strict=True)
    pair = (*first, *second) if len(adapters) == 1 else (torch.cat(first, 1), torch.cat(second, 2))
    kwargs["adapters"] = kwargs.get("adapters", {}) | {name: pair}
    return wrapper.base_layer(x, *args, **kwargs)


def _target(wrapper: Any) -> tuple[nn.Module, str, Any]:
    module, name = wrapper.get_base_layer(), getattr(wrapper, "parameter_name", "weight")
    return module, name, module._parameters.get(name)


@contextmanager
def _unpacked(module: nn.Module, name: str, packed: PackedTensor) -> Iterator[None]:
    """Meanwhile the module has a plain parameter, whose values are then packed."""
    module._parameters[name] = nn.Parameter(packed.to(torch.float32).clone(), False)
    try:
        yield
        packed.copy_(module._parameters[name])
    finally:
        module._parameters[name] = packed


def merge(wrapper: Any, stock: _Method, *args: Any, **kwargs: Any) -> None:
    module, name, packed = _target(wrapper)
    if not isinstance(packed, PackedTensor):
        stock(wrapper, *args, **kwargs)
        return
    if not _core.can_round_to(packed.format):
        raise ValueError(
            f"nothing can be merged into {name}, whose format {packed.format} only holds stored "
            'weights: keep the adapter apart, or load the model with weights="int8"'
        )
    if packed.format not in FLOAT_FORMATS.values():
        warnings.warn(
            f"merging rounds each weight plus its adapter to {packed.format} again, which loses "
            "the changes that are smaller than a step of that format: for exact results keep the "
            "adapter apart, or merge it into the original weights",
            stacklevel=3,
        )
    before = vars(wrapper).get("_moekit_unmerged") if wrapper.merged else packed.words()
    with _unpacked(module, name, packed):
        stock(wrapper, *args, **kwargs)
    wrapper._moekit_unmerged = before


def unmerge(wrapper: Any, stock: _Method) -> None:
    """Subtracting the adapter would not give the old weights back."""
    module, name, packed = _target(wrapper)
    if not (isinstance(packed, PackedTensor) and wrapper.merged):
        stock(wrapper)
    elif (words := vars(wrapper).pop("_moekit_unmerged", None)) is None:  # Packed after merging.
        with _unpacked(module, name, packed):
            stock(wrapper)
    else:
        packed.engine.layer.write(packed.slot.name, words, torch.get_num_threads())
        wrapper.merged_adapters.clear()


def inject_adapter(
    tuner: Any, stock: _Method, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    method = tuner.peft_config[adapter_name].init_lora_weights
    if str(method).lower().startswith(_CHANGES_THE_BASE) and any(
        isinstance(tensor, PackedTensor) and tensor.ndim == 2 for tensor in model.parameters()
    ):
        raise ValueError(
            f"init_lora_weights={method!r} changes the weights under the adapter, which moekit has "
            "packed and frozen: use the default, or leave the linear layers unpacked"
        )
    return stock(tuner, model, adapter_name, *args, **kwargs)
