"""A fast Mixture-of-Experts layer. Only `moekit.torch` and its two functions here need PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from moekit import _registration
from moekit._core import Load, load_plugin, routers
from moekit._routing import compare, prune, record_routing

if TYPE_CHECKING:
    from collections.abc import Mapping

    import numpy as np
    from numpy.typing import NDArray

    from moekit._layer import MoELayer, Routing, StepReport, route_logits

__all__ = [
    "Load",
    "MoELayer",
    "Routing",
    "StepReport",
    "accelerate",
    "compare",
    "expert_load",
    "load_plugin",
    "prune",
    "record_routing",
    "route_logits",
    "routers",
]

_registration.register_with_transformers()

if not TYPE_CHECKING:
    # Importing NumPy takes longer than most commands, which need none of it.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'moekit' has no attribute {name!r}")
        from moekit import _layer

        return globals().setdefault(name, getattr(_layer, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def accelerate[Model](
    model: Model, weights: str | None = None, *, router: Mapping[str, Any] | None = None
) -> Model:
    """Packs and freezes the routed experts of a transformers model or pipeline, and returns it.

    `weights` is a format such as "int8" or "int4". By default the values are kept exactly.
    `router` amends or replaces each layer's router.
    """
    from moekit.torch import _models

    _models.accelerate(model, weights, router)
    return model


def expert_load(model: object, *, reset: bool = False) -> dict[str, NDArray[np.int64]]:
    """How many tokens each expert has been given, by the name of its module.

    With `reset`, counting then starts again.
    """
    from moekit.torch import _models

    return _models.expert_load(model, reset)
