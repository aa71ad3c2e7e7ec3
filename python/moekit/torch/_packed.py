"""Frozen weights. The core holds their only copy, and a module holds a stand-in for each tensor."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from moekit import _core
from moekit._config import Formats
from moekit.torch import _cuda
from moekit.torch._engine import Engine, Gpu, Handle, attached, stream_of
from moekit.torch._slot import FLOAT_FORMATS, Slot

aten = torch.ops.aten
_TURNS = (aten.t.default, aten.transpose.int, aten.permute.default)


def _swaps(func: Any, args: Any) -> bool:
    return func(torch.empty(2, 3, device="meta"), *args[1:]).shape == (3, 2)


class Packed:
    """The parameters of a layer of the core's."""

    slots: tuple[Slot, ...]
    layer: Any
    _gpu: Gpu

    def _create(self, values: dict[str, Any], gpu: Gpu) -> None:
        raise NotImplementedError

    def words(self) -> dict[str, Any]:
        return {name: self.layer.read(name, True) for name in {slot.name for slot in self.slots}}

    def move(self, gpu: Gpu) -> None:
        if gpu != self._gpu:
            self._create(self.words(), gpu)

    def read(self, slot: Slot, dtype: torch.dtype) -> Tensor:
        """In main memory, and in the core's layout."""
        shape, _, _, held, *_ = self.layer.specs()[slot.name]
        if dtype != torch.bfloat16 or held == "f32":
            return torch.from_numpy(self.layer.read(slot.name, False)).to(dtype)
        if held == "bf16":  # An odd row is padded.
            return torch.from_numpy(self.layer.read(slot.name, True)).view(dtype)[..., : shape[-1]]
        return torch.from_numpy(self.layer.read_bfloat16(slot.name)).view(dtype)

    def write(self, slot: Slot, tensor: Tensor) -> None:
        """Rounding a row to its format again would move it. So a row keeps the words that it has,
        or takes those that `tensor` has from a state dict, if they give its values."""
        wanted = torch.from_dlpack(slot.to_core(tensor)).to(tensor.dtype)
        threads = torch.get_num_threads()

        def right_rows() -> Any:
            return (self.read(slot, tensor.dtype) == wanted).all(-1).flatten().numpy()

        offered = getattr(tensor, "moekit_words", None)
        if offered is not None:
            held = self.layer.read(slot.name, True)
            offered = offered.cpu().numpy().view(np.uint32)
            if offered.shape == held.shape and not np.array_equal(offered, held):
                self.layer.write(slot.name, offered, threads)
        if (right := right_rows()).all():
            return
        old = self.layer.read(slot.name, True)
        self.layer.write(slot.name, Slot(slot.name).to_core(wanted), threads)
        if right.any():
            new = self.layer.read(slot.name, True)
            new.reshape(len(right), -1)[right] = old.reshape(len(right), -1)[right]
            self.layer.write(slot.name, new, threads)


class PackedEngine(Packed, Engine):
    """Its calls bring no tensors, and any number of them share its one layer."""

    cache: _core.ExpertCache | None = None  # If the layer is paged.

    def __init__(
        self, like: Engine, weights: Formats, values: dict[str, Any] | _core.Layer, gpu: Gpu
    ) -> None:
        """`values` are a layer, or arrays in the core's layout: of floats or a format's words."""
        super().__init__(like.config, like.slots, like.load, like.division)
        self.weights = weights
        if isinstance(values, dict):
            self._create(values, gpu)
        else:
            self.layer, self._gpu = values, gpu

    @classmethod
    def of(cls, like: Engine, weights: Formats, tensors: Sequence[Tensor]) -> Self:
        values = {s.name: s.to_core(t) for s, t in zip(like.slots, tensors, strict=True)}
        return cls(like, weights, values, _cuda.gpu_of(tensors[0]))

    def __reduce__(self) -> Any:
        """In main memory, until it is next used."""
        like = Engine(self.config, self.slots, self.load, self.division)
        return PackedEngine, (like, self.weights, self.words(), None)

    def _create(self, values: dict[str, Any], gpu: Gpu) -> None:
        with stream_of(gpu):
            config = self.config_text(self.weights, gpu)
            self.layer = _core.Layer.create(config, values, self.parallelism)
        self._gpu = gpu

    def _take(self, weights: str, gpu: Gpu, stream: int | None) -> tuple[_core.Layer, list[Any]]:
        self.move(gpu)
        return self.layer, []

    def resident(self) -> NDArray[np.bool_]:
        """For each expert, whether it is in memory."""
        return np.array(self.layer.resident(), dtype=np.bool_)


class PackedTensor(Tensor):
    """Has a tensor's shape, type and device, and no memory. Reading it unpacks it."""

    handle: Tensor
    engine: Any  # A Packed.
    position: int  # Among the engine's slots.

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Offloading makes a parameter anew by calling its type."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of(cls, handle: Tensor, position: int, shape: Any, dtype: Any, device: Any) -> Self:
        tensor = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device, storage_size=0
        )
        tensor.handle, tensor.engine, tensor.position = handle, attached(handle), position
        return tensor

    @property
    def slot(self) -> Slot:
        return self.engine.slots[self.position]

    @property
    def format(self) -> str:
        return self.engine.layer.specs()[self.slot.name][3]

    def words(self) -> NDArray[np.uint32]:
        return self.engine.layer.read(self.slot.name, True)

    def unpacked(self) -> Tensor:
        slot = self.slot
        values = self.engine.read(slot, self.dtype)
        if not slot.suits(values, self.dtype):
            values = slot.from_core(values, values.new_empty(self.shape))
        return values.contiguous().to(self.device)

    def with_words(self) -> Tensor:
        """Unpacked, but so that it can be packed again with the same bits."""
        values = self.unpacked()
        if self.format not in FLOAT_FORMATS.values():
            values.moekit_words = torch.from_numpy(self.words().view(np.int32))
        return values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(first.is_inference()):
                return cls.of(first.handle, first.position, first.shape, first.dtype, first.device)
        if func in _TURNS and first.slot.name == "weight" and _swaps(func, args):
            with torch.inference_mode(first.is_inference()):
                fields = first.shape[::-1], first.dtype, first.device
                return cls.of(first.handle, 1 - first.position, *fields)
        if func is aten._to_copy.default:
            return first._converted(kwargs.get("dtype"), kwargs.get("device"))
        if func is aten.copy_.default:
            if not isinstance(first, cls):
                return first.copy_(args[1].unpacked())
            source = args[1].with_words() if isinstance(args[1], cls) else args[1]
            if source.shape != first.shape or source.dtype not in FLOAT_FORMATS:
                source = source.to(first.dtype).expand(first.shape)
            first.engine.write(first.slot, source)
            return first
        if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:  # In inference mode.
            return parts
        written = tree_leaves((first, kwargs.get("out"))) if func._schema.is_mutable else ()
        if func.is_view or cls in map(type, written):
            raise RuntimeError(
                f"moekit has packed and frozen these weights, so {func} cannot change or view "
                "them: read them with .clone(), replace them with load_state_dict, and give them "
                "to FSDP as ignored_params"
            )
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return func(*args, **kwargs)

    def _converted(self, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
        dtype, device = dtype or self.dtype, device or self.device
        if device.type == "meta":
            return torch.empty(self.shape, dtype=dtype, device=device)
        place = torch.empty(0, device=device)  # Knows which GPU "cuda" is.
        if place.device != self.device:
            self.engine.move(_cuda.gpu_of(place))
        return self.of(self.handle, self.position, self.shape, dtype, place.device)

    def share_memory_(self) -> Self:
        """The child of a fork shares the packed weights as they are."""
        return self

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["handle"], (self.position, self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(inner: Any, fields: Any, shape: Any, _: Any) -> "PackedTensor":
        return PackedTensor.of(inner["handle"], fields[0], shape, *fields[1:])

    def __reduce_ex__(self, protocol: Any) -> Any:
        fields = self.position, self.shape, self.dtype, self.device
        return _stand_in, (self.engine, *fields, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        make, arguments = self.__reduce_ex__(None)
        return make(*copy.deepcopy(arguments, memo))

    def __repr__(self) -> str:
        return f"PackedTensor({list(self.shape)}, dtype={self.dtype}, device={self.device})"


def _stand_in(
    engine: Packed, position: int, shape: Any, dtype: Any, device: Any, is_parameter: bool
) -> Tensor:
    with torch.inference_mode(False):
        tensor = PackedTensor.of(Handle(engine).tensor, position, shape, dtype, device)
        return nn.Parameter(tensor, False) if is_parameter else tensor


def install(engine: Packed, places: Sequence[tuple[nn.Module, str]], unpacks: bool = True) -> None:
    """Replaces each module's tensor of that name. With `unpacks`, their state dicts hold values,
    as before, and otherwise the stand-ins."""
    for position, (module, name) in enumerate(places):
        old = getattr(module, name)
        fields = old.shape, old.dtype, old.device, isinstance(old, nn.Parameter)
        setattr(module, name, _stand_in(engine, position, *fields))
    for module in {module for module, _ in places}:
        if unpacks:
            module.register_state_dict_post_hook(_unpack)
        module.register_load_state_dict_pre_hook(_never_assign)


def _unpack(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in (prefix + name for name in (*module._parameters, *module._buffers)):
        if isinstance(packed := state.get(key), PackedTensor):
            state[key] = packed.with_words()


def _never_assign(module: nn.Module, state: Any, prefix: str, metadata: Any, *_: object) -> None:
    tensors = (*module._parameters.values(), *module._buffers.values())
    if any(isinstance(tensor, PackedTensor) for tensor in tensors):
        metadata["assign_to_params_buffers"] = False
