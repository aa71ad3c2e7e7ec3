"""Sends some calls of other libraries' methods to moekit, where they offer no hook."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def _divert(owner: type, name: str, applies: Callable[[Any], bool], module: str) -> None:
    """If `applies`, the method calls its namesake in `module`, with the original as an argument."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not applies(self):
            return stock(self, *args, **kwargs)
        ours = getattr(importlib.import_module(f"moekit.torch.{module}"), name)
        return ours(self, stock, *args, **kwargs)

    setattr(owner, name, method)


def extend_transformers(modeling: ModuleType) -> None:
    """A quantizer is not told where its model is being saved."""

    def is_packed(model: Any) -> bool:
        return getattr(model, "quantization_method", None) == "moekit"

    _divert(modeling.PreTrainedModel, "save_pretrained", is_packed, "_saving")


def extend_peft(lora: ModuleType) -> None:
    """LoRA's layers hand their factors to our experts, and merge into packed weights."""

    def may_be_packed(_: object) -> bool:
        return "moekit.torch._packed" in sys.modules

    def runs_on_moekit(wrapper: Any) -> bool:
        config = vars(wrapper.get_base_layer()).get("config")
        return getattr(config, "_experts_implementation", None) == "moekit"

    layers = sys.modules["peft.tuners.lora.layer"]
    _divert(lora.LoraModel, "inject_adapter", may_be_packed, "_adapters")
    wrappers = [layers.Linear]
    if hasattr(layers, "ParamWrapper"):
        wrappers.append(layers.ParamWrapper)
        _divert(layers.ParamWrapper, "forward", runs_on_moekit, "_adapters")
    for wrapper in wrappers:
        _divert(wrapper, "merge", may_be_packed, "_adapters")
        _divert(wrapper, "unmerge", may_be_packed, "_adapters")
