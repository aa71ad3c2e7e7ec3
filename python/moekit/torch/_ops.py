"""The passes as PyTorch operators, for autograd and `torch.compile`.

A forward pass returns a ticket: a small tensor that keeps the core's tape alive, and names it.
Autograd saves, frees and recomputes the ticket like any activation, and the tape goes with it.
"""

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from moekit import _core
from moekit.torch._engine import Engine, Slot

_NO_LOSSES = [0.0, 0.0, 0.0]
_serials = itertools.count(1)
_tapes: dict[int, tuple[_core.Tape, _core.Layer, tuple[Slot, ...]]] = {}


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
    return _forward(engine, layer, x, gates, ids, mask, token_ids, seed, losses, None)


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
    tape: _core.Tape | None,
) -> tuple[Tensor, float]:
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    # A forward pass inside a backward pass is a recomputation, and was counted the first time.
    statistics = engine.statistics if torch._C._current_graph_task_id() == -1 else None
    threads = torch.get_num_threads()
    if ids is not None:
        layer.taped_experts(
            to_dlpack(x),
            to_dlpack(y),
            to_dlpack(ids.contiguous()),
            to_dlpack(gates),
            tape,
            statistics,
            threads,
        )
        return y, 0.0
    return y, layer.taped_forward(
        to_dlpack(x),
        to_dlpack(y),
        export(mask),
        export(token_ids),
        -1 if seed is None else int(seed),
        losses,
        tape,
        None if seed is None else statistics,
        threads,
    )


@torch.library.custom_op("moekit::forward", mutates_args=(), device_types="cpu")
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
    layer = engine.layer(tensors, weights)
    tape = _core.Tape() if keep else None
    y, loss = _forward(engine, layer, x, gates, ids, mask, token_ids, seed, losses, tape)
    serial = next(_serials)
    ticket = np.array([serial], np.int64)
    if tape is not None:
        _tapes[serial] = tape, layer, engine.slots
        weakref.finalize(ticket, _tapes.pop, serial)
    return y, x.new_tensor(loss, dtype=torch.float32), torch.from_numpy(ticket)


@_forward_op.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    loss = x.new_empty((), dtype=torch.float32)
    return x.new_empty(x.shape), loss, x.new_empty(1, dtype=torch.int64)


@torch.library.custom_op("moekit::backward", mutates_args=(), device_types="cpu")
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
    tape, layer, slots = _tapes[int(ticket)]
    trained = [(slots[i], tensor) for i, tensor in enumerate(tensors) if needs[i]]
    wanted = [(slot.name, tensor.dtype == torch.bfloat16) for slot, tensor in trained]
    grad_x, grad_gates = _empty_gradients(grad_y, gates, needs_x)
    arrays = to_dlpack(grad_y), export(grad_x if needs_x else None)
    threads = torch.get_num_threads()
    if gates is None:
        grads = layer.taped_backward(tape, *arrays, float(grad_loss), wanted, threads)
    else:
        grads = layer.taped_experts_backward(tape, *arrays, to_dlpack(grad_gates), wanted, threads)
    return [grad_x, grad_gates] + [
        slot.from_core(torch.from_dlpack(grad)).to(tensor.dtype)
        for (slot, tensor), grad in zip(trained, grads, strict=True)
    ]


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
