"""The quantizer "moekit" of transformers. What needs PyTorch is imported when it is used."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moekit import _core

if TYPE_CHECKING:
    from moekit._config import DenseChoice, WeightsChoice
    from moekit.torch._loader import Loader


@register_quantization_config("moekit")
class MoekitConfig(QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`, with the options of `moekit.load_model`."""

    def __init__(
        self,
        weights: WeightsChoice = None,
        dense: DenseChoice = None,
        router: Mapping[str, Any] | None = None,
        memory: int | str | None = None,
        quant_method: str = "moekit",
    ) -> None:
        if memory is not None:
            _core.parse_bytes(str(memory))
        if isinstance(weights, Mapping):
            weights = {str(key): name for key, name in weights.items()}
        self.quant_method = quant_method
        self.weights = weights
        self.dense = dense
        self.router = dict(router) if isinstance(router, Mapping) else router
        self.memory = memory
        self.gguf: str | None = None  # The file that holds what a state dict lacks.

    def to_dict(self) -> dict[str, Any]:
        """What is saved. The formats are in the saved file, and the memory is a machine's."""
        kept = {"router": self.router, "dense": False if self.dense is False else None}
        return {"quant_method": self.quant_method} | {
            key: value for key, value in kept.items() if value is not None
        }


@register_quantizer("moekit")
class MoekitQuantizer(HfQuantizer):
    is_trainable = is_qat_trainable = is_compileable = True
    _loader: Loader
    # While a model is being saved, what is not packed, and that file's metadata.
    saving: tuple[dict[str, Any], dict[str, str]] | None = None

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        from moekit.torch._loader import Loader

        files, device_map = kwargs["checkpoint_files"], kwargs["device_map"]
        self._loader = Loader(model, self.quantization_config, files, device_map)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return hasattr(self, "_loader") and self._loader.packs_on_arrival(param_name)

    def get_quantize_ops(self) -> Loader:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._loader.finish()
        del self._loader

    def get_state_dict_and_metadata(self, *_: object) -> tuple[Any, dict[str, str]]:
        return self.saving or (None, {})
