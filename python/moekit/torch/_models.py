"""Functions of a whole model."""

import copy
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from moekit import _core
from moekit.torch import _packed
from moekit.torch._base import LayerModule
from moekit.torch._experts import is_experts, recognise, slots_of
from moekit.torch._packed import ADAPTER_ADVICE, PackedEngine, PackedTensor
from moekit.torch._routers import replace_routers
from moekit.torch._slot import format_of


def _module_of(model: object) -> nn.Module:
    module = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a PyTorch module or a pipeline, but got {type(model).__name__}")
    return module


def _check(name: str, experts: nn.Module, weights: str | None, offloads: bool) -> None:
    if name.endswith("base_layer"):
        raise ValueError(f"accelerate cannot pack {name}, which has an adapter: {ADAPTER_ADVICE}")
    for attribute in slots_of(experts):
        tensor = experts._parameters.get(attribute)
        if isinstance(tensor, PackedTensor):
            if weights not in (None, packed := tensor.engine.weights):
                raise ValueError(
                    f"the experts are already packed as {packed}: load the model again"
                )
        elif type(tensor) is not nn.Parameter:
            raise ValueError(
                f"accelerate cannot pack {name}.{attribute}, which is pruned, parametrised, "
                "sharded or quantised: make it a plain parameter, or use "
                'experts_implementation="moekit"'
            )
        elif not (tensor.is_meta and offloads):
            format_of(tensor)
    engine = recognise(experts).handle.engine
    _core.Layer.create_borrowing(
        engine.config_text(weights or "f32"), [(slot.name, False) for slot in engine.slots], None
    )


def _freeze(experts: nn.Module, weights: str | None) -> None:
    known = recognise(experts)
    tensors = [getattr(experts, attribute) for attribute in known.attributes]
    if tensors[0].is_meta:  # Offloaded. Each call borrows what the model's hook has fetched.
        for tensor in tensors:
            tensor.requires_grad_(False)
        if weights is not None:
            warnings.warn(f"offloaded experts keep their type, not {weights}", stacklevel=4)
    elif not isinstance(tensors[0], PackedTensor):
        engine = PackedEngine.of(known.handle.engine, weights or format_of(tensors[0]), tensors)
        _packed.install(engine, [(experts, attribute) for attribute in known.attributes])
    # A config of its own, since the model's chooses the implementation for all its experts.
    experts.config = copy.deepcopy(experts.config)
    experts.config._experts_implementation = "moekit"


def accelerate(given: object, weights: str | None, router: Mapping[str, Any] | None) -> None:
    """The modules stay, and with them their hooks. Only their experts' parameters are replaced."""
    model = _module_of(given)
    found = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that take an `experts_implementation`"
        )
    offloads = any(hasattr(module, "_hf_hook") for module in model.modules())
    for name, experts in found.items():  # Whatever is refused is refused before anything changes.
        _check(name, experts, weights, offloads)
    replace_routers(model, router)
    for experts in found.values():  # Each original is freed before the next is packed.
        _freeze(experts, weights)
    # A checkpoint stays mapped, its experts included, as long as any tensor lies in it.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_leaf:
            storage = tensor.untyped_storage()
            if not (storage.resizable() or storage.is_shared()):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().clone()


def expert_load(given: object, reset: bool) -> dict[str, NDArray[np.int64]]:
    model, loads = _module_of(given), {}
    for name, module in model.named_modules():
        if isinstance(module, LayerModule):
            handle = module._handle
        elif is_experts(module) and module.config._experts_implementation == "moekit":
            handle = recognise(module).handle
        else:
            continue
        loads[name] = handle.engine.load.of("lifetime", reset)[:-1].numpy()
    if not loads:
        raise ValueError(
            f"moekit runs no experts of this {type(model).__name__}: "
            'use moekit.accelerate or experts_implementation="moekit" first'
        )
    return loads
