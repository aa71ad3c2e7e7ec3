"""Matches what a model's files store with the modules that transformers has built for it."""

import os
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moekit import _core
from moekit.torch import _gguf


def _fetch(folder: Path, name: str) -> None:
    """transformers downloads only the files that it reads itself."""
    repository = folder.parent.parent
    if not (folder / name).exists() and repository.name.startswith("models--"):
        hub_name = repository.name.removeprefix("models--").replace("--", "/")
        hf_hub_download(hub_name, name, revision=folder.name, cache_dir=repository.parent)


def _has_codes(file: str) -> bool:
    if not file.endswith(".safetensors"):
        config = Path(file).with_name("config.json")
        return config.exists() and b'"quantization_config"' in config.read_bytes()
    with safe_open(file, "pt") as tensors:
        types = {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    return not types <= {"F64", "F32", "BF16", "F16", "I64", "BOOL"}


class Source:
    def __init__(self, model: Any, files: Sequence[str] | None, gguf: str | None) -> None:
        self._model, self._gguf = model, gguf
        self._file = Path(gguf or files[0]) if gguf or files else None  # type: ignore[index]
        self.other_patterns: set[str] = set()  # Of the stored tensors that we read.
        packed = _core.packed_file_of(self._file) if self._file and not gguf else None
        if packed is not None and self._file is not None:
            _fetch(self._file.parent, packed)
        self.is_packed = packed is not None
        self._files = files or ()
        conversions = [] if gguf else get_model_conversion_mapping(model)
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._modules = dict(model.named_modules())

    def is_plain(self) -> bool:
        """Whether transformers can read it all, though it has no quantizer but ours."""
        return not (self._gguf or self.is_packed or any(map(_has_codes, self._files)))

    @cached_property
    def _stored(self) -> _core.Model:
        if self._file is None or not (self._gguf or self._file.suffix == ".safetensors"):
            raise ValueError("the weights are not in safetensors files")
        return _core.Model.open(self._file)

    def _renamed(self, stored: str) -> tuple[str, bool]:
        """As transformers would, and whether it would also change the values."""
        if self._gguf:
            return _gguf.rename(stored, self._model.config), False
        if self.is_packed and stored.rpartition(".")[0] in self._modules:
            return stored, False
        name, converter = rename_source_key(stored, self._renamings, self._converters)
        prefix, top = f"{self._model.base_model_prefix}.", name.partition(".")[0]
        if top not in self._modules:  # One of the two is the base model alone.
            name = name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
        return name, converter is not None

    def experts(self, modules: Collection[str]) -> dict[str, _core.StoredExperts]:
        found = {}
        for stored in self._stored.experts():
            path = self._renamed(stored.tensors[0])[0].split(".")
            shared = {m: os.path.commonprefix([path, m.split(".")]) for m in modules}
            name = max(modules, key=lambda module: len(shared[module]))
            # The config may leave layers out.
            if re.findall(r"\.\d+\b", name) == re.findall(r"\.\d+\b", ".".join(shared[name])):
                found[name] = stored
                others = (t for t in stored.tensors if ".experts." not in t and not self._gguf)
                self.other_patterns.update(re.escape(self._renamed(t)[0]) for t in others)
        if missing := [name for name in modules if name not in found]:
            raise ValueError(f"{self._file} has no experts for {missing[0]}")
        return found

    def dense(self, wanted: Collection[str]) -> dict[str, _core.StoredDense]:
        """The matrices that are stored quantised, and those of `wanted` that are stored as such."""
        found: dict[str, _core.StoredDense] = {}
        for module in self._stored.dense_names():
            if ".experts." in module:
                continue
            key, converted = self._renamed(module if self._gguf else f"{module}.weight")
            name = key.removesuffix(".weight")
            weight = getattr(self._modules.get(name), "weight", None)
            if getattr(weight, "ndim", 0) != 2:
                continue
            stored = self._stored.dense(module)
            if converted and stored.quantized:
                raise ValueError(
                    f"{self._file}: transformers rearranges {module}, which is quantised"
                )
            if not converted and (stored.quantized or self._gguf or name in wanted):
                found[name] = stored
        if self._gguf and "lm_head" not in found and found["model.embed_tokens"].quantized:
            found["lm_head"] = found["model.embed_tokens"]
        return found

    def restore(self, part: str) -> None:
        """Loads the saved tensors with that in their names, whose modules are only now there."""
        with safe_open(self._file, "pt") as file:
            saved = {key: file.get_tensor(key) for key in file.keys() if part in key}  # noqa: SIM118
        self._model.load_state_dict(saved, strict=False)

    def row_order(self, name: str) -> Any:
        """The stored rows of a dense matrix, in the module's order."""
        return _gguf.row_order(name, self._model.config) if self._gguf else slice(None)
