"""Configs as dicts, and where published models are. The core checks what a config says."""

import errno
import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from moekit import _core

type Config = dict[str, Any]
type Formats = str | Config  # One for all of the experts' matrices, or the keys that give theirs.
type WeightsChoice = str | Mapping[Any, str | None] | None
type DenseChoice = str | Literal[False] | None
type PathLike = str | os.PathLike[str]


def to_text(config: Mapping[str, Any]) -> str:
    def plain(value: object) -> object:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"a config cannot hold {value!r}")

    return json.dumps(dict(config), default=plain)


def read_config(config: Mapping[str, Any] | PathLike) -> Config:
    """A copy of a dict, or the contents of a file."""
    if isinstance(config, Mapping):
        return json.loads(to_text(config))
    return json.loads(_core.Layer.read_config(existing(config)))


def with_weights(config: Config, weights: Formats) -> Config:
    """A copy of `config` whose routed experts have that format."""
    keys = {"weights": weights} if isinstance(weights, str) else weights
    return config | {"experts": config["experts"] | keys}


def existing(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return path


def find_model(model: PathLike, revision: str | None, layer: int | None) -> Path:
    """A local path as it is. Of a name on the Hugging Face Hub, that layer is downloaded."""
    is_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    if not is_name or os.path.exists(model) or str(model).endswith(".safetensors"):
        return existing(model)
    return _download(str(model), revision, layer)


def _download(name: str, revision: str | None, layer: int | None) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise ImportError(
            f"{name} is not a local path, and downloading it needs `pip install huggingface_hub`"
        ) from error
    folder = Path(snapshot_download(name, revision=revision, allow_patterns=["config.json"]))
    _core.check_model_config(folder)

    def fetch(*patterns: str) -> None:
        # The folder is named after its commit, which a new upload cannot change.
        snapshot_download(name, revision=folder.name, allow_patterns=list(patterns))

    whole, index = "model.safetensors", "model.safetensors.index.json"
    fetch(whole, index)
    if (folder / whole).exists() or (folder / index).exists():
        fetch(*map(glob.escape, _core.shards_of_layer(folder, layer)))
    else:
        fetch("model*.safetensors")
    return folder
