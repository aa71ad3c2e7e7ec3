"""Joins transformers and PEFT as they are imported, before this package or after it.

Importing them here would cost every user of the package several seconds.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from moekit import _diverting


def _experts_forward(*args: object, **kwargs: object) -> object:
    # Imported late, so that a PyTorch too old for us matters only to those who choose moekit.
    from moekit.torch import _experts

    forward: Callable[..., object] = _experts.experts_forward
    return forward(*args, **kwargs)


def _offer_experts(module: ModuleType) -> None:
    if hasattr(module, "torch"):  # transformers also works without it.
        module.ExpertsInterface.register("moekit", _experts_forward)


_WHEN_IMPORTED: dict[str, Callable[[ModuleType], object]] = {
    "transformers.integrations.moe": _offer_experts,
    "transformers.quantizers.auto": lambda _: importlib.import_module("moekit._quantizer"),
    "transformers.modeling_utils": _diverting.extend_transformers,
    "peft.tuners.lora.model": _diverting.extend_peft,
}


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _WHEN_IMPORTED[self.name](module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _WHEN_IMPORTED else None
        if spec is not None and spec.origin is not None:
            spec.loader = _RegisteringLoader(name, spec.origin)
        return spec


def register() -> None:
    imported = [name for name in _WHEN_IMPORTED if name in sys.modules]
    sys.meta_path.insert(0, _Finder())
    for name in imported:
        _WHEN_IMPORTED[name](sys.modules[name])
