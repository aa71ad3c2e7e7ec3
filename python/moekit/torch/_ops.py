"""The passes as PyTorch operators, for autograd, tracing and `torch.compile`.

A forward pass returns a ticket: a small tensor that carries the core's tape. Autograd saves, frees
and recomputes the ticket like any activation, and the tape goes with it.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from moekit.torch._engine import Batch, Losses, attach, attached, engine_of
from moekit.torch._packed import PackedTensor
from moekit.torch._slot import FLOAT_FORMATS, format_of

_PLAIN = {Tensor, nn.Parameter}
# A graph that the compiler replayed would skip our Python, and with it the tickets.
OPTIONS: dict[str, Any] = {
    "mutates_args": (),
    "device_types": ("cpu", "cuda"),
    "tags": (torch.Tag.cudagraph_unsafe,),
}


def autocast_type(x: Tensor) -> torch.dtype | None:
    """Of the enclosing autocast for the device of `x`, if there is one."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def is_transformed() -> bool:
    """Under forward-mode differentiation, or a transform of torch.func."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_observed(inputs: tuple[Tensor, ...]) -> bool:
    """Whether a tracer, a mode or a kind of tensor must see an operator."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    return traced or not _PLAIN.issuperset(map(type, inputs)) or has_torch_function(inputs)


def admit(handle: Tensor, tensors: list[Tensor], batch: Batch) -> tuple[Tensor, list[Tensor]]:
    """Refuses what no pass can take. Returns the engine to run, and the tensors that it borrows."""
    dual = forward_ad._current_level >= 0 and any(
        t is not None and type(t) is not PackedTensor and forward_ad.unpack_dual(t)[1] is not None
        for t in (batch.x, batch.gates, *tensors)
    )
    if dual or torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "moekit has no forward-mode derivatives, and does not run under the transforms of "
            "torch.func: use backward() or torch.autograd.grad"
        )
    device, packed = batch.x.device, 0
    for tensor in tensors:
        if tensor.device != device or tensor.dtype not in FLOAT_FORMATS:
            format_of(tensor)
            raise ValueError(
                f"the input is on {device}, but the layer has weights on {tensor.device}: "
                "move one of them with .to()"
            )
        packed += type(tensor) is PackedTensor
    if not packed:
        return handle, tensors
    if packed < len(tensors) or not (torch.compiler.is_compiling() or _packed_together(tensors)):
        raise RuntimeError(
            "moekit packed this module's weights together, and some have since been replaced or "
            "adapted: change them with load_state_dict, or before they are packed"
        )
    return tensors[0].handle, []


def _packed_together(tensors: list[Any]) -> bool:
    engine = tensors[0].engine
    return all(t.position == i and t.engine is engine for i, t in enumerate(tensors))


def run(
    handle: Tensor, weights: str, tensors: list[Tensor], batch: Batch, losses: Losses = None
) -> tuple[Tensor, Tensor | float]:
    """The output and the auxiliary loss, for what `admit` returned."""
    x, gates = batch.x, batch.gates
    inputs = (x, *tensors) if gates is None else (x, gates, batch.ids, *tensors)
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if keep or is_observed(inputs):
        y, loss, _ = _forward_op(tensors, *batch, handle, weights, losses, keep)
        return y, loss
    # The dispatcher would take longer than the rest of our Python.
    return attached(handle).forward(weights, tensors, batch, losses, False)[:2]


@torch.library.custom_op("moekit::forward", **OPTIONS)
def _forward_op(
    tensors: list[Tensor],
    x: Tensor,
    gates: Tensor | None,
    ids: Tensor | None,
    mask: Tensor | None,
    token_ids: Tensor | None,
    seed: Tensor | None,
    replay: Tensor | None,
    sequence_offsets: Tensor | None,
    state: Tensor | None,
    next_state: Tensor | None,
    handle: Tensor,
    weights: str,
    losses: list[float] | None,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    batch = Batch(x, gates, ids, mask, token_ids, seed, replay, sequence_offsets, state, next_state)
    y, loss, done = engine_of(handle).forward(weights, tensors, batch, losses, keep)
    # It is a float, and so differentiable, so that a second derivative reaches _backward_op, which
    # has none, and fails.
    ticket = torch.zeros(1, dtype=torch.float32, device="cpu")
    return y, x.new_full((), loss, dtype=torch.float32), attach(done if keep else None, ticket)


@_forward_op.register_fake
def _(tensors: list[Tensor], x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    loss = x.new_empty((), dtype=torch.float32)
    return x.new_empty(x.shape), loss, loss.new_empty(1, device="cpu")


@torch.library.custom_op("moekit::backward", **OPTIONS)
def _backward_op(
    tensors: list[Tensor],
    needs: list[bool],
    needs_x: bool,
    grad_y: Tensor,
    grad_loss: Tensor,
    batch: list[Tensor | None],
    ticket: Tensor,
    handle: Tensor,
    weights: str,
    losses: list[float] | None,
) -> list[Tensor]:
    """The gradients of the input and the gates (empty if not wanted), then of those in `needs`."""
    engine, inputs = engine_of(handle), Batch(*batch)
    # A ticket has no tape if a hook has copied it, or if the pass was traced without gradients.
    done = attached(ticket) or engine.forward(weights, tensors, inputs, losses, True)[2]
    grad_x, grad_gates = _empty_gradients(grad_y, inputs.gates, needs_x)
    results = grad_x if needs_x else None, None if inputs.gates is None else grad_gates
    scale = 0.0 if losses is None else float(grad_loss)  # Reading it waits for a GPU.
    return [grad_x, grad_gates, *engine.backward(done, tensors, needs, grad_y, scale, *results)]


def _empty_gradients(grad_y: Tensor, gates: Tensor | None, needs_x: bool) -> list[Tensor]:
    return [
        grad_y.new_empty(grad_y.shape if needs_x else 0),
        grad_y.new_empty(0 if gates is None else gates.shape, dtype=torch.float32),
    ]


@_backward_op.register_fake
def _(
    tensors: list[Tensor], needs: list[bool], needs_x: bool, grad_y: Tensor, *rest: Any
) -> list[Tensor]:
    trained = itertools.compress(tensors, needs)
    gates = Batch(*rest[1]).gates
    return _empty_gradients(grad_y, gates, needs_x) + [t.new_empty(t.shape) for t in trained]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, *batch, ctx.handle, ctx.weights, ctx.losses, keep = inputs
    if keep:  # The tape has its own copy of the batch, so the caller may go on to change it.
        batch = [t.data if type(t) is Tensor else t for t in batch]
    ctx.save_for_backward(output[2], *batch, *tensors)


def _backward(ctx: Any, grad_y: Tensor, grad_loss: Tensor, _: Tensor) -> tuple[Any, ...]:
    ticket, *saved = ctx.saved_tensors
    batch, tensors = saved[: len(Batch._fields)], saved[len(Batch._fields) :]
    needs, needs_x, needs_gates, *rest = ctx.needs_input_grad
    needs = list(needs) if tensors else []
    settings = ctx.handle, ctx.weights, ctx.losses
    grad_x, grad_gates, *grads = _backward_op(
        tensors, needs, needs_x, grad_y, grad_loss, batch, ticket, *settings
    )
    return (
        [grads.pop(0) if needed else None for needed in needs],
        grad_x if needs_x else None,
        grad_gates.to(batch[1].dtype) if needs_gates else None,
        *[None] * len(rest),
    )


_forward_op.register_autograd(_backward, setup_context=_save)
