"""A core layer on a GPU, and its passes on PyTorch's current stream.

A matrix that has the core's own layout is lent to it, and so is never out of date. Any other
parameter is copied, on the GPU if the core can do that. A small one is copied there for every pass,
which is safer than watching it, and lets PyTorch use it in a graph.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from moekit import _core
from moekit._config import Config, to_text
from moekit.torch import _cuda, _watch
from moekit.torch._slot import Slot

_MOST_VALUES_TO_COPY_ALWAYS = 1 << 21


def cuda_config(config: Config) -> str:
    threads = config.get("backend", {}).get("threads", 0)
    return to_text(config | {"backend": {"type": "cuda", "threads": threads}})


def _place(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _OptimizerSteps:
    """Of all optimizers. A fused step leaves no trace in the tensors that it writes."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add)

    def _add(self, *_: Any) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


def _stamp(tensor: Tensor) -> Hashable | None:
    """On a GPU, `torch._foreach_*` writes past the mark that _watch sets, but counts a version."""
    stamp = _watch.stamp(tensor)
    if stamp is None:
        return None
    steps = tensor.requires_grad and _optimizer_steps().count
    return stamp, tensor.is_inference() or tensor._version, steps


@dataclass
class _Held:
    """What the core has of one tensor."""

    slot: Slot
    place: Hashable = None
    lent: bool = False
    cheap: bool = False  # To copy.
    stamp: Hashable | None = None  # None if the next call must copy again.

    def follows(self, tensor: Tensor) -> bool:
        # Asking for its address would end the watch on a tensor.
        if self.stamp is not None:
            return self.stamp == _stamp(tensor)
        return self.place == _place(tensor)


class GpuLayer:
    def __init__(self, core: _core.Layer, slots: Sequence[Slot], device: torch.device) -> None:
        self.core = core
        self.device = device
        self._held = [_Held(slot) for slot in slots]
        # Graphs refer to these, and to the layer.
        self.captured: list[_core.GpuTape] = []
        self._trained_by_graph = False
        self._copied_on: int | None = None  # The stream of a copy that later calls will rely on.
        with torch.inference_mode(False):
            self._counts = torch.zeros(core.choices() + 1, dtype=torch.int64, device=device)
        _cuda.wait(device)

    @classmethod
    def create(
        cls,
        config: Config,
        slots: Sequence[Slot],
        tensors: Sequence[Tensor],
        parallelism: _core.Parallelism | None,
        lend: bool,
    ) -> "GpuLayer":
        device = tensors[0].device
        values, lendable = {}, set()
        for slot, tensor in zip(slots, tensors, strict=True):
            check_device(slot.name, tensor, device)
            arranged = slot.arranged(tensor)
            values[slot.name] = _cuda.export(arranged)
            if lend and arranged.data_ptr() == tensor.data_ptr():
                lendable.add(slot.name)
        with _cuda.current_stream(device) as stream:
            if _cuda.is_capturing():
                raise RuntimeError("call a moekit layer once before you capture it in a CUDA graph")
            core = _core.Layer.gpu_create(
                stream, cuda_config(config), values, lendable, parallelism
            )
        return cls(core, slots, device)

    def follow(self, tensors: Sequence[Tensor], training: bool) -> None:
        """Brings the core up to date with `tensors`, if there are any."""
        self._await_copy()
        for held, tensor in zip(self._held, tensors, strict=False):
            if held.lent:
                if _place(tensor) != held.place:
                    self._write(held, tensor)
            elif held.cheap or (tensor.requires_grad and (training or self._trained_by_graph)):
                # A graph's step leaves no trace, and a pass may be captured in one.
                self._write(held, tensor)
            elif held.stamp is None or held.stamp != _stamp(tensor):
                self._write_and_watch(held, tensor)

    def refresh(self, name: str, tensor: Tensor) -> None:
        self._write_and_watch(next(h for h in self._held if h.slot.name == name), tensor)

    def _write_and_watch(self, held: _Held, tensor: Tensor) -> None:
        self._write(held, tensor)
        with _cuda.current_stream(self.device) as stream:
            # A captured copy has not been made.
            if not (held.lent or held.cheap or _cuda.is_capturing()):
                held.stamp, self._copied_on = _stamp(tensor), stream

    def _await_copy(self) -> None:
        """The caller cannot know to order the stream of an earlier copy before this one."""
        if self._copied_on is None:
            return
        with _cuda.current_stream(self.device) as stream:
            if self._copied_on != stream and not _cuda.is_capturing():
                _cuda.wait(self.device)
                self._copied_on = None

    def _write(self, held: _Held, tensor: Tensor) -> None:
        name = held.slot.name
        check_device(name, tensor, self.device)
        arranged = held.slot.arranged(tensor)
        same = arranged.data_ptr() == tensor.data_ptr()
        with _cuda.current_stream(self.device) as stream:
            written = self.core.gpu_write(stream, name, _cuda.export(arranged), same)
            if written == _core.Written.NOT:
                if _cuda.is_capturing():
                    raise RuntimeError(
                        f"{name} is refreshed through the host, which cannot be captured in a "
                        "CUDA graph: freeze it, and call the layer once first"
                    )
                self.core.write(name, Slot(name).to_core(arranged), torch.get_num_threads())
        held.place, held.lent, held.stamp = _place(tensor), written == _core.Written.LENT, None
        held.cheap = written != _core.Written.NOT and tensor.numel() <= _MOST_VALUES_TO_COPY_ALWAYS

    def forward(
        self,
        x: Tensor,
        gates: Tensor | None,
        ids: Tensor | None,
        mask: Any,
        token_ids: Any,
        seed: int,
        losses: list[float],
        keep: bool,
        statistics: _core.Statistics | None,
    ) -> tuple[Tensor, float, _core.GpuTape]:
        """`mask` and `token_ids` are capsules in main memory."""
        y = torch.empty_like(x, memory_format=torch.contiguous_format)
        tape = _core.GpuTape(keep)
        counts = None if statistics is None else _cuda.export(self._counts)
        arrays = _cuda.export(x), _cuda.export(y)
        with _cuda.current_stream(self.device) as stream:
            if _cuda.is_capturing():
                self.captured.append(tape)
                self._trained_by_graph |= keep
            if ids is None or gates is None:
                loss = self.core.gpu_forward(
                    stream, *arrays, mask, token_ids, seed, losses, tape, counts, statistics
                )
                return y, loss, tape
            check_device("the experts' ids", ids, self.device)
            check_device("the experts' weights", gates, self.device)
            routing = _cuda.export(ids.int()), _cuda.export(gates.float())
            self.core.gpu_experts(stream, *arrays, *routing, tape, counts)
        return y, 0.0, tape

    def backward(
        self,
        tape: _core.GpuTape,
        tensors: Sequence[Tensor],
        needs: Sequence[bool],
        grad_y: Tensor,
        grad_x: Tensor | None,
        grad_gates: Tensor | None,
        grad_loss: float,
    ) -> list[Tensor]:
        """The f32 gradients of those in `needs`, in the core's layout."""
        specs = self.core.specs()
        grads = {}
        for held, tensor, needed in zip(self._held, tensors, needs, strict=False):
            # Sharding moves parameters between the passes, and another pass may bring others.
            if not held.follows(tensor):
                self._write(held, tensor)
            if needed:
                held.stamp = None
                shape, _ = specs[held.slot.name]
                grads[held.slot.name] = grad_y.new_empty(shape, dtype=torch.float32)
        arrays = _cuda.export(grad_y), _cuda.export(grad_x), _cuda.export(grad_gates)
        results = {name: _cuda.export(grad) for name, grad in grads.items()}
        with _cuda.current_stream(self.device) as stream:
            if _cuda.is_capturing():
                self.captured.append(tape)
            self.core.gpu_backward(stream, tape, *arrays, grad_loss, results)
        return list(grads.values())

    def move_load(self, statistics: _core.Statistics) -> None:
        """Waits for the GPU, and adds what it has counted since the last time."""
        _cuda.wait(self.device)
        *counts, tokens = self._counts.tolist()
        if tokens > 0:
            statistics.add(counts, tokens)
            self._counts.zero_()
            _cuda.wait(self.device)


def check_device(name: str, tensor: Tensor, gpu: torch.device | None) -> None:
    if _cuda.gpu_of(tensor) != gpu:
        raise ValueError(
            f"{name} is on {tensor.device}, but the layer is on {gpu or 'cpu'}: "
            "move one of them with .to()"
        )


def empty_cache() -> None:
    """Frees the GPU memory that is kept for the activations of later passes."""
    _core.free_spare_tapes()
