"""A fast Mixture-of-Experts layer. Only `moekit.torch` and the functions of models need PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from moekit import _registration
from moekit._core import Load, PagingStats, load_plugin, routers
from moekit._routing import compare, prune, record_routing

if TYPE_CHECKING:
    from collections.abc import Mapping

    import numpy as np
    from numpy.typing import NDArray

    from moekit._config import DenseChoice, PathLike, WeightsChoice
    from moekit._layer import MoELayer, Routing, StepReport, route_logits
    from moekit._quantizer import MoekitConfig as MoekitConfig

__all__ = [
    "Load",
    "MoELayer",
    "PagingStats",
    "Routing",
    "StepReport",
    "accelerate",
    "compare",
    "expert_load",
    "load_model",
    "load_plugin",
    "paging_stats",
    "prune",
    "record_routing",
    "route_logits",
    "routers",
]

_registration.register()

if not TYPE_CHECKING:
    # Importing NumPy takes longer than most commands, which need none of it.
    def __getattr__(name: str) -> object:
        if name == "MoekitConfig":  # Not in __all__, as it needs transformers.
            from moekit._quantizer import MoekitConfig

            return MoekitConfig
        if name not in __all__:
            raise AttributeError(f"module 'moekit' has no attribute {name!r}")
        from moekit import _layer

        return globals().setdefault(name, getattr(_layer, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def accelerate[Model](
    model: Model,
    weights: WeightsChoice = None,
    dense: DenseChoice = None,
    router: Mapping[str, Any] | None = None,
) -> Model:
    """Packs and freezes the routed experts of a transformers model or pipeline, and returns it.

    `weights` is a format such as "int8" or "int4", or a dict of them by matrix ("down"), layer (3),
    both ("3.down") or "*". By default the values are kept exactly. Linear layers run on moekit's
    kernels where that is faster; `dense` is a format to pack and freeze them in, or False to leave
    them to PyTorch. `router` amends or replaces each layer's router.
    """
    from moekit.torch import _models

    _models.accelerate(model, weights, dense, router)
    return model


def load_model(
    path: PathLike,
    weights: WeightsChoice = None,
    dense: DenseChoice = None,
    router: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    **from_pretrained: Any,
) -> Any:
    """A transformers model whose experts are packed as they are read.

    `path` is a name on the Hugging Face Hub, a folder or a GGUF file. `weights`, `dense` and
    `router` are as for `accelerate`. With `memory`, such as "8GiB", only that much of the experts
    is in memory at a time.
    """
    from moekit._quantizer import MoekitConfig
    from moekit.torch import _opening

    return _opening.load_model(path, MoekitConfig(weights, dense, router, memory), from_pretrained)


def paging_stats(model: object) -> PagingStats:
    """How often a model from `load_model` has found an expert's matrix in memory, or read it."""
    from moekit.torch import _models

    return _models.paging_stats(model)


def expert_load(model: object, *, reset: bool = False) -> dict[str, NDArray[np.int64]]:
    """How many tokens each expert has been given, by the name of its module.

    With `reset`, counting then starts again.
    """
    from moekit.torch import _models

    return _models.expert_load(model, reset)
