"""`load_model`: `from_pretrained` with our quantizer in place of the checkpoint's own."""

import inspect
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from moekit._config import PathLike, existing
from moekit._quantizer import MoekitConfig
from moekit.torch import _gguf

# Arguments that say where the files are, and those that a config would take for its own.
_WHERE = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_LOADING = ("dtype", "torch_dtype", "trust_remote_code")


def _model_class(config: Any) -> Any:
    """The one that wrote the checkpoint."""
    own = getattr(transformers, (config.architectures or [""])[0], None)
    return own if inspect.isclass(own) else AutoModelForCausalLM


def load_model(path: PathLike, options: MoekitConfig, given: dict[str, Any]) -> Any:
    if "quantization_config" in given:
        raise TypeError("load_model takes weights= and dense= in place of a quantization_config")
    name = os.path.expanduser(path)
    where = {key: given.pop(key) for key in _WHERE if key in given}
    if gguf := given.pop("gguf_file", None):
        name = cached_file(name, gguf, **where)
    if gguf or name.lower().endswith(".gguf"):
        options.gguf = str(existing(name))
        config, vectors = _gguf.read(Path(options.gguf), given)
        family = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        return family.from_pretrained(
            None, config=config, state_dict=vectors, quantization_config=options, **given
        )
    loading = {key: given.pop(key) for key in _LOADING if key in given}
    if (config := given.pop("config", None)) is None:
        trusted = loading.get("trust_remote_code")
        config, given = AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=trusted, **where, **given
        )
    else:
        config = type(config).from_dict(config.to_dict())
    # The core reads the files' own scheme, for which transformers would want a GPU.
    for part in config, config.get_text_config(decoder=True):
        saved = vars(part).pop("quantization_config", None)
        if isinstance(saved, dict) and saved.get("quant_method") == "moekit":
            options.router = saved.get("router") if options.router is None else options.router
            options.dense = saved.get("dense") if options.dense is None else options.dense
    return _model_class(config).from_pretrained(
        name, config=config, quantization_config=options, **where, **loading, **given
    )
