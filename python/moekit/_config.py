"""Configs as dicts, and where published models are. The core checks what a config says."""

import errno
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moekit import _core

type Config = dict[str, Any]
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


def with_weights(config: Config, weights: str) -> Config:
    """A copy of `config` whose routed experts have that format."""
    return config | {"experts": config["experts"] | {"weights": weights}}


def existing(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return path


def find_model(model: PathLike, revision: str | None) -> Path:
    """A local path as it is. A name on the Hugging Face Hub is downloaded to its cache."""
    is_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    if not is_name or os.path.exists(model) or str(model).endswith(".safetensors"):
        return existing(model)
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise ImportError(
            f"{model} is not a local path, and downloading it needs `pip install huggingface_hub`"
        ) from error
    return Path(
        snapshot_download(
            model,
            revision=revision,
            allow_patterns=["*.json", "*.safetensors"],
            # Some repositories hold their weights a second time, in another layout.
            ignore_patterns=["*/*", "consolidated*"],
        )
    )
