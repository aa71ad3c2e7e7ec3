"""Fills a model's packed weights from their files, while transformers loads the rest."""

import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.constants import HF_HOME
from torch import nn
from transformers.utils.logging import tqdm

from moekit import _core
from moekit._config import Formats
from moekit.torch import _cuda, _dense, _formats, _models
from moekit.torch._engine import stream_of
from moekit.torch._experts import matrices_of, recognise
from moekit.torch._linear import PackedMatrix
from moekit.torch._packed import PackedEngine
from moekit.torch._routers import GATE, replace_routers
from moekit.torch._source import Source

# What is left for activations and attention's cache when the memory is not given.
_RESERVED_BYTES = 2 << 30


class _Experts(NamedTuple):
    stored: _core.StoredExperts
    formats: Formats
    config: str  # For the host.


class Loader:
    """Starts on a model whose parameters have no memory yet."""

    def __init__(
        self, model: Any, options: Any, files: Sequence[str] | None, device_map: Any
    ) -> None:
        self._model, self._options = model, options
        self._modules = _models.find_experts(model)
        _formats.check_keys(options.weights, {n: matrices_of(m) for n, m in self._modules.items()})
        _dense.check(model, options.dense)
        places = set(map(str, device_map.values())) if isinstance(device_map, Mapping) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("moekit's experts cannot be offloaded by a device_map: use memory=")
        self._experts: dict[str, _Experts] = {}
        self._dense: dict[str, _core.StoredDense] = {}
        self._linears = _dense.linears(model)
        self._to_pack = _dense.packable(model) if isinstance(options.dense, str) else {}
        with torch.device("cpu"):
            for module in self._modules.values():
                recognise(module)
        self._source = Source(model, files, options.gguf)
        try:
            self._plan()
        except (ValueError, RuntimeError) as error:
            if options.memory is not None or not self._source.is_plain():
                raise
            self._experts, self._dense = {}, {}
            for name, module in self._modules.items():
                _models.check_experts(name, module, options.weights, offloads=True)
            warnings.warn(f"{error}; so transformers reads the experts, more slowly", stacklevel=2)
        self._detach()

    def _plan(self) -> None:
        for name, stored in self._source.experts(self._modules).items():
            module = self._modules[name]
            held, group = stored.formats()
            held = {matrix: held.get(matrix, "f32") for matrix in matrices_of(module)}
            formats = _formats.choose(self._options.weights, name, held, group)
            config = recognise(module).handle.engine.config_text(formats)
            stored.check(config)
            self._experts[name] = _Experts(stored, formats, config)
        self._dense = self._source.dense(self._to_pack)

    def _detach(self) -> None:
        """transformers neither loads nor misses a tensor that is not a parameter."""
        places = [(name, a) for name in self._experts for a in self._attributes(name)]
        tied = self._model.all_tied_weights_keys
        places += [(name, "weight") for name in self._dense if f"{name}.weight" not in tied]
        for name, attribute in places:
            module = self._model.get_submodule(name)
            vars(module)[attribute], module._parameters[attribute] = (
                getattr(module, attribute),
                None,
            )
        prefix = f"{self._model.base_model_prefix}."
        names = (name.removeprefix(prefix) for name in (*self._experts, *self._dense))
        patterns = {rf"(^|\.){re.escape(name)}\.(?!bias$)" for name in names}
        if self._options.router and self._source.is_packed:
            patterns.add(re.escape(f".{GATE}."))
        self._model._keys_to_ignore_on_load_unexpected |= patterns | self._source.other_patterns

    def _attributes(self, name: str) -> list[str]:
        return recognise(self._modules[name]).attributes

    def packs_on_arrival(self, parameter: str) -> bool:
        return not self._experts and parameter.rpartition(".")[0] in self._modules

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        """transformers calls this for each tensor of experts that it reads itself."""
        self._pack_arrived()
        return tensors

    def _pack_arrived(self) -> None:
        for name, module in self._modules.items():
            if not any(tensor.is_meta for tensor in module.parameters(recurse=False)):
                _models.pack_experts(name, module, self._options.weights, unpacks=False)
                module._is_hf_initialized = True

    def finish(self) -> None:
        _models.unmap(self._model)
        if not self._experts:
            self._pack_arrived()
        cache = self._cache()
        work = [*self._dense, *self._experts]
        for name in tqdm(work, "Packing weights", disable=cache is not None and not self._dense):
            if name in self._experts:
                self._fill_experts(name, cache)
            else:
                self._fill_dense(name)
        for target, source in self._model.all_tied_weights_keys.items():
            if self._model.get_parameter(target).is_meta:  # What it shares has only now been read.
                module, _, attribute = target.rpartition(".")
                setattr(
                    self._model.get_submodule(module), attribute, self._model.get_parameter(source)
                )
        _dense.convert(self._model, self._options.dense, unpacks=False)
        replace_routers(self._model, self._options.router)
        if self._options.router and self._source.is_packed:
            self._source.restore(f".{GATE}.")

    def _device(self, name: str) -> torch.device:
        """That of the nearest parameter, which transformers has placed."""
        while True:
            tensors = self._model.get_submodule(name).parameters()
            if (found := next((t for t in tensors if not t.is_meta), None)) is not None:
                return found.device
            if not name:
                return torch.device("cpu")
            name = name.rpartition(".")[0]

    def _attach(self, name: str, attribute: str, device: torch.device) -> None:
        """Makes the tensor a parameter again, with no memory, for a stand-in to replace."""
        module = self._model.get_submodule(name)
        old = vars(module).pop(attribute, module._parameters.get(attribute))
        empty = torch.empty((), dtype=old.dtype, device=device).expand(old.shape)
        module.register_parameter(attribute, nn.Parameter(empty, False))

    def _cache(self) -> _core.ExpertCache | None:
        """None if the experts are all read now."""
        memory = self._options.memory
        if any(_cuda.gpu_of(torch.empty(0, device=self._device(n))) for n in self._modules):
            if memory is not None:
                raise ValueError("memory= is for experts in main memory, not on a GPU")
            return None
        if memory is not None:
            return _core.ExpertCache(_core.parse_bytes(str(memory)))
        needed = sum(experts.stored.check(experts.config) for experts in self._experts.values())
        free = _core.free_memory() - sum(stored.bytes for stored in self._dense.values())
        if needed > (room := max(free - _RESERVED_BYTES, free // 2)):
            warnings.warn(
                f"the experts take {needed / 2**30:.1f} GiB, so only the busiest "
                f"{room / 2**30:.1f} GiB will be in memory; memory= sets that",
                stacklevel=2,
            )
            return _core.ExpertCache(room)
        rounds = any(experts.stored.rounds(experts.config) for experts in self._experts.values())
        return _core.ExpertCache(None) if self._source.is_packed and not rounds else None

    def _fill_experts(self, name: str, cache: _core.ExpertCache | None) -> None:
        (stored, formats, config), module = self._experts[name], self._modules[name]
        device, threads = self._device(name), torch.get_num_threads()
        gpu = _cuda.gpu_of(torch.empty(0, device=device))
        known = recognise(module)
        if cache is not None and stored.rounds(config):
            # Rounding is too slow to repeat at each miss. The file lasts while it is open.
            Path(HF_HOME).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=HF_HOME, prefix=".moe-") as folder:
                stored = stored.rounded_into(Path(folder, name), config, threads)
        with stream_of(gpu):
            layer = stored.load(known.handle.engine.config_text(formats, gpu), cache, threads)
        for attribute in known.attributes:
            self._attach(name, attribute, device)
        engine = PackedEngine(known.handle.engine, formats, layer, gpu)
        engine.cache = cache
        _models.install_experts(module, engine, unpacks=False)

    def _fill_dense(self, name: str) -> None:
        stored, module = self._dense[name], self._model.get_submodule(name)
        device, wanted = self._device(name), self._options.dense
        gpu = _cuda.gpu_of(torch.empty(0, device=device))
        shape, threads = tuple(module.weight.shape), torch.get_num_threads()
        if stored.shape != shape:
            raise ValueError(f"{name}.weight must be {shape}, but is stored as {stored.shape}")
        rows = self._source.row_order(name)
        if name in self._to_pack:
            weights = wanted
        elif name in self._linears and wanted is None and stored.coded:
            weights = stored.format
        else:
            values = torch.from_numpy(stored.floats(threads)[rows]).to(device, module.weight.dtype)
            vars(module).pop("weight", None)
            module.weight = nn.Parameter(values)
            return
        with stream_of(gpu):
            layer = stored.load(weights, gpu is not None, threads)
            if not isinstance(rows, slice):
                layer.write("weight", layer.read("weight", True)[:, rows].copy(), threads)
        self._attach(name, "weight", device)
        _dense.install(module, PackedMatrix(layer, gpu), unpacks=False)
