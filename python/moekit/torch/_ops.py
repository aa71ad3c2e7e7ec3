"""The passes as PyTorch operators, for autograd and `torch.compile`.

A forward pass returns a ticket: a small tensor that keeps the core's tape alive, and names it.
Autograd saves, frees and recomputes the ticket like any activation, and the tape goes with it.
"""

import itertools
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from moekit import _core
from moekit.torch._engine import Engine
from moekit.torch._gpu import GpuLayer
from moekit.torch._slot import Slot

_NO_LOSSES = [0.0, 0.0, 0.0]
_serials = itertools.count(1)
# A graph that the compiler replayed would skip our Python, and with it the tickets.
_OPTIONS: dict[str, Any] = {
    "mutates_args": (),
    "device_types": ("cpu", "cuda"),
    "tags": (torch.Tag.cudagraph_unsafe,),
}


class _Pass(NamedTuple):
    tape: Any  # Of the kind that the layer takes.
    layer: _core.Layer | GpuLayer
    slots: tuple[Slot, ...]
    has_losses: bool
    replicas: int


_tapes: dict[int, _Pass] = {}


def autocast_type(x: Tensor) -> torch.dtype | None:
    """Of the enclosing autocast for the device of `x`, if there is one."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def run(
    engine: Engine,
    weights: str | None,
    tensors: list[Tensor],
    x: Tensor,
    *,
    ids: Tensor | None = None,
    gates: Tensor | None = None,
    mask: Tensor | None = None,
    token_ids: Tensor | None = None,
    seed: Tensor | None = None,
    losses: list[float] = _NO_LOSSES,
) -> tuple[Tensor, Tensor | float]:
    """Returns the output and the auxiliary loss.

    With `ids` and `gates` only the routed experts run. A `seed` means training.
    """
    keep = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, gates, *tensors)
    )
    if keep or torch.compiler.is_compiling():
        y, loss, _ = _forward_op(
            x, gates, tensors, engine.handle, weights, ids, mask, token_ids, seed, losses, keep
        )
        return y, loss
    # The dispatcher would take longer than the rest of our Python.
    layer = engine.layer(tensors, weights)
    return _forward(engine, layer, x, gates, ids, mask, token_ids, seed, losses, False)[:2]


def export(tensor: Tensor | None) -> Any:
    return None if tensor is None else to_dlpack(tensor)


def _forward(
    engine: Engine,
    layer: _core.Layer,
    x: Tensor,
    gates: Tensor | None,
    ids: Tensor | None,
    mask: Tensor | None,
    token_ids: Tensor | None,
    seed: Tensor | None,
    losses: list[float],
    keep: bool,
) -> tuple[Tensor, float, Any]:
    """Returns the output, the auxiliary loss, and with `keep` the tape."""
    engine.check_call(x)
    # A forward pass inside a backward pass is a recomputation, and was counted the first time.
    counted = torch._C._current_graph_task_id() == -1 and (ids is not None or seed is not None)
    statistics = engine.statistics if counted else None
    batch = export(mask), export(token_ids), -1 if seed is None else int(seed), losses
    if engine.gpu is not None:
        return engine.gpu.forward(x, gates, ids, *batch, keep, statistics)
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    tape = _core.Tape() if keep else None
    threads = torch.get_num_threads()
    if ids is None:
        loss = layer.taped_forward(to_dlpack(x), to_dlpack(y), *batch, tape, statistics, threads)
        return y, loss, tape
    routing = to_dlpack(ids.contiguous()), to_dlpack(gates)
    layer.taped_experts(to_dlpack(x), to_dlpack(y), *routing, tape, statistics, threads)
    return y, 0.0, tape


@torch.library.custom_op("moekit::forward", **_OPTIONS)
def _forward_op(
    x: Tensor,
    gates: Tensor | None,
    tensors: list[Tensor],
    handle: Tensor,
    weights: str | None,
    ids: Tensor | None,
    mask: Tensor | None,
    token_ids: Tensor | None,
    seed: Tensor | None,
    losses: list[float],
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    engine = Engine.find(handle)
    layer = engine.layer(tensors, weights, training=keep)
    y, loss, tape = _forward(engine, layer, x, gates, ids, mask, token_ids, seed, losses, keep)
    serial = next(_serials)
    ticket = np.array([serial], np.int64)
    if keep:
        _tapes[serial] = _Pass(
            tape, engine.gpu or layer, engine.slots, any(losses), engine.replicas
        )
        weakref.finalize(ticket, _tapes.pop, serial)
    return y, x.new_full((), loss, dtype=torch.float32), torch.from_numpy(ticket)


@_forward_op.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    loss = x.new_empty((), dtype=torch.float32)
    return x.new_empty(x.shape), loss, x.new_empty(1, dtype=torch.int64, device="cpu")


@torch.library.custom_op("moekit::backward", **_OPTIONS)
def _backward_op(
    ticket: Tensor,
    grad_y: Tensor,
    grad_loss: Tensor,
    gates: Tensor | None,
    tensors: list[Tensor],
    needs_x: bool,
    needs: list[bool],
) -> list[Tensor]:
    """The gradients of the input and the gates (empty if not wanted), then of those in `needs`."""
    if int(ticket) not in _tapes:
        raise RuntimeError("moekit cannot go backward after a hook has copied its saved tensors")
    tape, layer, slots, has_losses, replicas = _tapes[int(ticket)]
    trained = [(slots[i], tensor) for i, tensor in enumerate(tensors) if needs[i]]
    grad_x, grad_gates = _empty_gradients(grad_y, gates, needs_x)
    results = grad_x if needs_x else None, None if gates is None else grad_gates
    scale = float(grad_loss) if has_losses else 0.0  # Reading it waits for a GPU.
    if isinstance(layer, GpuLayer):
        grads = layer.backward(tape, tensors, needs, grad_y, *results, scale)
    else:
        wanted = [(slot.name, tensor.dtype == torch.bfloat16) for slot, tensor in trained]
        grads = _backward_on_host(layer, tape, wanted, grad_y, *results, scale)
    if replicas > 1:
        grads = [grad.div_(replicas) for grad in grads]
    return [grad_x, grad_gates] + [
        slot.from_core(grad.to(tensor.dtype))
        for (slot, tensor), grad in zip(trained, grads, strict=True)
    ]


def _backward_on_host(
    layer: _core.Layer,
    tape: _core.Tape,
    wanted: list[tuple[str, bool]],
    grad_y: Tensor,
    grad_x: Tensor | None,
    grad_gates: Tensor | None,
    grad_loss: float,
) -> list[Tensor]:
    arrays = to_dlpack(grad_y), export(grad_x)
    threads = torch.get_num_threads()
    if grad_gates is None:
        grads = layer.taped_backward(tape, *arrays, grad_loss, wanted, threads)
    else:
        grads = layer.taped_experts_backward(tape, *arrays, to_dlpack(grad_gates), wanted, threads)
    return [torch.from_dlpack(grad) for grad in grads]


def _empty_gradients(grad_y: Tensor, gates: Tensor | None, needs_x: bool) -> list[Tensor]:
    return [
        grad_y.new_empty(grad_y.shape if needs_x else 0),
        grad_y.new_empty(0 if gates is None else gates.shape, dtype=torch.float32),
    ]


@_backward_op.register_fake
def _(
    ticket: Tensor,
    grad_y: Tensor,
    grad_loss: Tensor,
    gates: Tensor | None,
    tensors: list[Tensor],
    needs_x: bool,
    needs: list[bool],
) -> list[Tensor]:
    trained = itertools.compress(tensors, needs)
    return _empty_gradients(grad_y, gates, needs_x) + [t.new_empty(t.shape) for t in trained]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, gates, tensors, *_ = inputs
    ctx.save_for_backward(output[2], gates, *tensors)


def _backward(ctx: Any, grad_y: Tensor, grad_loss: Tensor, _: Tensor) -> tuple[Any, ...]:
    ticket, gates, *tensors = ctx.saved_tensors
    needs_x, needs_gates, needs, *rest = ctx.needs_input_grad
    needs = list(needs) if tensors else []
    grad_x, grad_gates, *grads = _backward_op(
        ticket, grad_y, grad_loss, gates, tensors, needs_x, needs
    )
    return (
        grad_x if needs_x else None,
        grad_gates.to(gates.dtype) if needs_gates else None,
        [grads.pop(0) if needed else None for needed in needs],
        *[None] * len(rest),
    )


_forward_op.register_autograd(_backward, setup_context=_save)
