"""Functions of a whole model."""

import itertools

import numpy as np
from numpy.typing import NDArray
from torch import nn

from moekit.torch import _watch
from moekit.torch._engine import PackedEngine
from moekit.torch._experts import PackedExperts, engine_of, is_experts, new_engine
from moekit.torch._module import MoE


def accelerate(model: nn.Module, weights: str | None) -> None:
    packed = {m.weights for m in model.modules() if isinstance(m, PackedExperts)}
    if weights is not None and packed - {weights}:
        raise ValueError(f"the experts are already packed as {min(packed)}: load the model again")
    places: dict[nn.Module, list[str]] = {}  # Layers may share their experts.
    for name, module in model.named_modules(remove_duplicate=False):
        if name and is_experts(module):
            places.setdefault(module, []).append(name)
    if not places and not packed:
        raise ValueError(
            f"{type(model).__name__} has no experts that take an `experts_implementation`"
        )
    # Whatever is refused is refused before anything changes.
    engines = {module: new_engine(module, PackedEngine) for module in places}
    while places:  # One at a time, so that each original is freed before the next is packed.
        module, names = places.popitem()
        replacement = PackedExperts(module, *engines.pop(module), weights)
        for name in names:
            model.set_submodule(name, replacement)
    # A checkpoint stays mapped, its experts included, as long as any tensor lies in it.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        _watch.own(tensor)


def expert_load(model: nn.Module, reset: bool) -> dict[str, NDArray[np.int64]]:
    loads = {}
    for name, module in model.named_modules():
        if isinstance(module, MoE | PackedExperts):
            statistics = module._engine.load()
        elif is_experts(module) and module.config._experts_implementation == "moekit":
            statistics = engine_of(module)[0].load()
        else:
            continue
        loads[name] = statistics.lifetime.counts
        if reset:
            statistics.reset_lifetime()
    if not loads:
        raise ValueError(
            f"moekit runs no experts of this {type(model).__name__}: "
            'use moekit.accelerate or experts_implementation="moekit" first'
        )
    return loads
