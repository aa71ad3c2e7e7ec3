"""Runs the core's passes on PyTorch's tensors, in main memory or on a GPU's current stream.

An engine keeps no weights: each pass borrows the tensors that it is given, so none can be stale.
"""

import json
import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from moekit import _core
from moekit._arrays import router_extras
from moekit._config import Config, Formats, to_text, with_weights
from moekit.torch import _cuda
from moekit.torch._load import LoadCounter
from moekit.torch._ranks import Division
from moekit.torch._slot import Slot

type Gpu = torch.device | None  # None is main memory.
type Losses = list[float] | None  # The balance, sequence balance and z weights, if they are wanted.

_NO_STREAM = nullcontext()
_LEAST_BYTES_TO_REUSE = 2 << 20
_lending = ContextVar("lending", default=False)


def attach(value: object, tensor: Tensor) -> Tensor:
    """Lets `tensor` carry `value` through an operator, and keep it alive."""
    tensor.untyped_storage().moekit_value = value
    return tensor


def attached(tensor: Tensor) -> Any:
    """None for a copy of such a tensor."""
    return getattr(tensor.untyped_storage(), "moekit_value", None)


def stream_of(gpu: Gpu) -> AbstractContextManager[int | None]:
    return _NO_STREAM if gpu is None else _on_current_stream(gpu)


@contextmanager
def _on_current_stream(gpu: torch.device) -> Iterator[int]:
    """The core's memory is then PyTorch's, whose cache no other allocator can take back from."""
    with _cuda.current_stream(gpu) as stream:
        token = _lending.set(True)
        try:
            yield stream
        finally:
            _lending.reset(token)


_core.allocate_with(lambda gpu, size: _cuda.allocate(gpu, size) if _lending.get() else None)


class Batch(NamedTuple):
    """With `ids` and `gates` only the routed experts run. A `seed` means training."""

    x: Tensor
    gates: Tensor | None = None
    ids: Tensor | None = None
    mask: Tensor | None = None
    token_ids: Tensor | None = None
    seed: Tensor | None = None
    replay: Tensor | None = None  # These four are in main memory.
    sequence_offsets: Tensor | None = None
    state: Tensor | None = None
    next_state: Tensor | None = None

    def extras(self) -> tuple[Any, ...] | None:
        if self.replay is None and self.sequence_offsets is None and self.state is None:
            return None
        arrays = [None if tensor is None else tensor.numpy() for tensor in self[-4:]]
        return router_extras(tuple(self.x.shape), *arrays)


class Pass(NamedTuple):
    layer: _core.Layer
    tape: _core.Tape


class _Pool:
    """What modules of one shape share: layers that are not in use, and memory for gradients."""

    def __init__(self) -> None:
        self.layers: defaultdict[Hashable, dict[int | None, list[_core.Layer]]] = defaultdict(dict)
        self.spares = _core.Spares()


_pools: "weakref.WeakValueDictionary[Hashable, _Pool]" = weakref.WeakValueDictionary()


def empty_cache() -> None:
    """Frees the memory that is kept for later passes: for gradients, and activations on a GPU."""
    for pool in list(_pools.values()):
        pool.spares = _core.Spares()
    _core.free_spare_tapes()


class Engine:
    """Each call brings its tensors, in the order of `slots`."""

    def __init__(
        self, config: Config, slots: Sequence[Slot], load: LoadCounter, division: Division | None
    ) -> None:
        self.config = config
        self.slots = tuple(slots)
        self.load = load
        self.division = division
        self.parallelism = None if division is None else division.parallelism
        self.replicas = 1  # Under DistributedDataParallel, gradients are means over these.
        self._pool = _pools.setdefault((to_text(config), self.slots, division), _Pool())
        self._captured: list[Pass] = []  # Graphs refer to these.

    def __reduce__(self) -> Any:
        made_from = self.config, self.slots, self.load, self.division
        return Engine, made_from, {"replicas": self.replicas}

    def tell_other_ranks(self, error: Exception) -> None:
        """For an error from outside the core. The others would wait for this rank."""
        if self.division is not None:
            self.division.report(str(error))

    def config_text(self, weights: Formats, gpu: Gpu = None) -> str:
        config = with_weights(self.config, weights)
        return to_text(config if gpu is None else config | {"backend": {"type": "cuda"}})

    def _take(self, weights: str, gpu: Gpu, stream: int | None) -> tuple[_core.Layer, list[Any]]:
        """A layer for one pass, and where to put it back. Each serves one stream."""
        by_stream = self._pool.layers[weights, gpu]
        idle = by_stream.setdefault(stream, [])
        if not idle and gpu is not None and _cuda.is_capturing():
            # Creating one may wait, and a capture begins with every stream finished.
            idle += [layers.pop() for layers in by_stream.values() if layers]
        try:
            return idle.pop(), idle
        except IndexError:
            borrowed = [(slot.name, slot.interleaved) for slot in self.slots]
        config = self.config_text(weights, gpu)
        return _core.Layer.create_borrowing(config, borrowed, self.parallelism), idle

    def _loan(self, tensors: Sequence[Tensor], stream: int | None) -> Any:
        export = to_dlpack if stream is None else _cuda.export
        arrays = [export(t.mT if self.slots[i].transposed else t) for i, t in enumerate(tensors)]
        return arrays, torch.get_num_threads(), stream

    def forward(
        self, weights: str, tensors: Sequence[Tensor], batch: Batch, losses: Losses, keep: bool
    ) -> tuple[Tensor, float, Pass]:
        """The output, the auxiliary loss, and what `backward` needs if `keep` is true."""
        x, gates, ids, mask, token_ids, seed, *_ = batch
        gpu = _cuda.gpu_of(x)
        # A forward pass inside a backward pass is a recomputation, and was counted the first time.
        counted = (ids is not None or seed is not None) and torch._C._current_graph_task_id() == -1
        export = to_dlpack if gpu is None else _export_rows
        with stream_of(gpu) as stream:
            try:
                y = torch.empty_like(x, memory_format=torch.contiguous_format)
                routing = None, None
                if ids is not None and gates is not None:
                    ids = ids if ids.dtype == torch.int64 else ids.long()
                    if gpu is not None:
                        ids, gates = ids.clamp(-1, self.load.choices).int(), gates.float()
                    routing = export(ids), export(gates)
                arrays = export(x), export(y), *routing, *_per_token(mask, token_ids)
                load, extras = self.load.on(gpu), batch.extras()
                loan = self._loan(tensors, stream)
            except Exception as error:
                self.tell_other_ranks(error)
                raise
            layer, idle = self._take(weights, gpu, stream)
            done, counts = Pass(layer, _core.Tape(keep)), export(load) if counted else None
            step = -1 if seed is None else int(seed)
            try:
                loss = layer.taped_forward(loan, done.tape, *arrays, step, losses, counts, extras)
            finally:
                idle.append(layer)
            if ids is None and torch._C._current_graph_task_id() == -1:
                self.load.last_routing = done.tape.routed
            if gpu is not None and _cuda.is_capturing():
                self._captured.append(done)
        return y, loss, done

    def backward(
        self,
        done: Pass,
        tensors: Sequence[Tensor],
        needs: Sequence[bool],
        grad_y: Tensor,
        grad_loss: float,
        grad_x: Tensor | None,
        grad_gates: Tensor | None,
    ) -> list[Tensor]:
        """Fills the last two, and returns the gradients of the tensors in `needs`."""
        gpu = _cuda.gpu_of(grad_y)
        export = to_dlpack if gpu is None else _export_rows
        trained = {self.slots[i]: tensor for i, tensor in enumerate(tensors) if needs[i]}
        grads = {}
        for slot, t in trained.items():
            rounds = t.dtype == torch.bfloat16 and done.layer.rounds_gradient(slot.name)
            shape = t.mT.shape if slot.transposed else t.shape
            grads[slot] = self._empty(shape, t.dtype if rounds else torch.float32, t.device)
        outputs = {slot.name: export(grad) for slot, grad in grads.items()}
        to_x, to_gates = (None if t is None else export(t) for t in (grad_x, grad_gates))
        with stream_of(gpu) as stream:
            loan, source = self._loan(tensors, stream), export(grad_y)
            done.layer.taped_backward(loan, done.tape, source, to_x, to_gates, grad_loss, outputs)
            if gpu is not None and _cuda.is_capturing():
                self._captured.append(done)
        for slot, tensor in trained.items():
            if self.replicas > 1:
                grads[slot].div_(self.replicas)
            if not slot.suits(grads[slot], tensor.dtype):
                result = self._empty(tensor.shape, tensor.dtype, tensor.device)
                grads[slot] = slot.from_core(grads[slot], result)
        return list(grads.values())

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _LEAST_BYTES_TO_REUSE:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.from_dlpack(self._pool.spares.take(size)).view(dtype).view(shape)

    def route(self, weights: str, tensors: Sequence[Tensor], batch: Batch) -> Any:
        gpu = _cuda.gpu_of(batch.x)
        arrays = to_dlpack(batch.x.cpu()), None, *_per_token(batch.mask, batch.token_ids)
        with stream_of(gpu) as stream:
            layer, idle = self._take(weights, gpu, stream)
            try:
                return layer.route(self._loan(tensors, stream), *arrays, 0, batch.extras())
            finally:
                idle.append(layer)


class Handle:
    """An engine as a tensor, which operators take, so that layers can share compiled code."""

    def __init__(self, engine: Any) -> None:
        self.engine: Engine = engine
        # The tensor describes an engine that needs no weights or ranks, for a graph that is saved.
        plain = type(engine) is Engine and engine.division is None
        text = json.dumps([engine.config, engine.slots, engine.load.choices] if plain else None)
        with torch.inference_mode(False):
            self.tensor = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        attach(engine, self.tensor)

    def __reduce__(self) -> Any:
        return Handle, (self.engine,)


def engine_of(handle: Tensor) -> Engine:
    if (engine := attached(handle)) is not None:
        return engine
    if (fields := json.loads(bytes(handle.tolist()))) is None:
        raise RuntimeError(
            "a graph of packed or divided experts cannot be copied, saved or loaded: "
            "save the model's state_dict(), and trace it again"
        )
    config, slots, choices = fields
    engine = Engine(config, [Slot(*slot) for slot in slots], LoadCounter(choices), None)
    return attached(attach(engine, handle))


def _export_rows(tensor: Tensor) -> Any:
    return _cuda.export(tensor.contiguous())


def _per_token(mask: Tensor | None, token_ids: Tensor | None) -> tuple[Any, Any]:
    """In main memory, where the core reads them for any device."""
    if mask is not None:
        if mask.dtype != torch.bool and not torch.equal(mask.bool().to(mask.dtype), mask):
            raise ValueError("mask must hold only 1 for a token and 0 for padding")
        mask = to_dlpack(mask.to("cpu", torch.uint8).contiguous())
    if token_ids is not None:
        wide = token_ids.cpu()
        if not torch.equal(wide.int().to(wide.dtype), wide):
            raise ValueError("token_ids must be integers that fit in 32 bits")
        token_ids = to_dlpack(wide.int().contiguous())
    return mask, token_ids
