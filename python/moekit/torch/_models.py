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
from moekit._config import DenseChoice, Formats, WeightsChoice
from moekit.torch import _dense, _formats, _packed
from moekit.torch._base import LayerModule
from moekit.torch._blocks import module_of
from moekit.torch._experts import is_experts, matrices_of, recognise, slots_of
from moekit.torch._packed import PackedEngine, PackedTensor
from moekit.torch._routers import replace_routers
from moekit.torch._slot import FLOAT_FORMATS, format_of


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that take an `experts_implementation`"
        )
    return found


def _held(experts: nn.Module) -> dict[str, str]:
    tensors = {matrix: getattr(experts, f"{matrix}_proj") for matrix in matrices_of(experts)}
    return {
        matrix: t.format if isinstance(t, PackedTensor) else FLOAT_FORMATS.get(t.dtype, "f32")
        for matrix, t in tensors.items()
    }


def _chosen(name: str, experts: nn.Module, weights: WeightsChoice) -> Formats:
    return _formats.choose(weights, name, _held(experts))


def check_experts(name: str, experts: nn.Module, weights: WeightsChoice, offloads: bool) -> None:
    for attribute in slots_of(experts):
        tensor = experts._parameters.get(attribute)
        if isinstance(tensor, PackedTensor):
            if _chosen(name, experts, weights) != _chosen(name, experts, None):
                packed = " and ".join(dict.fromkeys(_held(experts).values()))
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
    config = engine.config_text(_chosen(name, experts, weights))
    _core.Layer.create_borrowing(config, [(slot.name, False) for slot in engine.slots], None)


def _run_on_moekit(experts: nn.Module) -> None:
    """With a config of its own, since the model's chooses for all its experts."""
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = "moekit"


def install_experts(experts: nn.Module, engine: PackedEngine, unpacks: bool) -> None:
    _packed.install(engine, [(experts, a) for a in recognise(experts).attributes], unpacks)
    experts.resident = engine.resident
    _run_on_moekit(experts)


def pack_experts(name: str, experts: nn.Module, weights: WeightsChoice, unpacks: bool) -> None:
    known = recognise(experts)
    tensors = [getattr(experts, attribute) for attribute in known.attributes]
    if tensors[0].is_meta:  # Offloaded. Each call borrows what the model's hook has fetched.
        for tensor in tensors:
            tensor.requires_grad_(False)
        if weights is not None:
            warnings.warn(f"offloaded experts keep their type, not {weights}", stacklevel=4)
        _run_on_moekit(experts)
    elif not isinstance(tensors[0], PackedTensor):
        engine = PackedEngine.of(known.handle.engine, _chosen(name, experts, weights), tensors)
        install_experts(experts, engine, unpacks)


def unmap(model: nn.Module) -> None:
    """A checkpoint stays mapped, its experts included, as long as any tensor lies in it."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_leaf:
            storage = tensor.untyped_storage()
            if not (storage.resizable() or storage.is_shared()):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().clone()


def accelerate(
    given: object, weights: WeightsChoice, dense: DenseChoice, router: Mapping[str, Any] | None
) -> None:
    """The modules stay, and with them their hooks. Only their parameters are replaced."""
    model = module_of(given)
    found = find_experts(model)
    # Whatever is refused is refused before anything changes.
    _formats.check_keys(weights, {name: matrices_of(experts) for name, experts in found.items()})
    offloads = any(hasattr(module, "_hf_hook") for module in model.modules())
    for name, experts in found.items():
        check_experts(name, experts, weights, offloads)
    _dense.check(model, dense)
    replace_routers(model, router)
    for name, experts in found.items():  # Each original is freed before the next is packed.
        pack_experts(name, experts, weights, unpacks=True)
    _dense.convert(model, dense, unpacks=True)
    unmap(model)


def paging_stats(given: object) -> _core.PagingStats:
    for tensor in module_of(given).parameters():
        if isinstance(tensor, PackedTensor) and getattr(tensor.engine, "cache", None):
            return tensor.engine.cache.counts()
    raise ValueError("the model's experts are not paged: give load_model a memory=")


def expert_load(given: object, reset: bool) -> dict[str, NDArray[np.int64]]:
    model, loads = module_of(given), {}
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
