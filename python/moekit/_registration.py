"""Offers `experts_implementation="moekit"` to transformers, whichever is imported first.

Importing transformers here would cost every user of the package several seconds.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_MODULE = "transformers.integrations.moe"


def _experts_forward(*args: object, **kwargs: object) -> object:
    # Imported late, so that a PyTorch too old for us matters only to those who choose moekit.
    from moekit.torch import _experts

    forward: Callable[..., object] = _experts.experts_forward
    return forward(*args, **kwargs)


def _register(module: ModuleType) -> None:
    if hasattr(module, "torch"):  # transformers also works without it.
        module.ExpertsInterface.register("moekit", _experts_forward)


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None and spec.origin is not None:
            spec.loader = _RegisteringLoader(name, spec.origin)
        return spec


def register_with_transformers() -> None:
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())
