"""Linear layers on the core's kernels, with PyTorch's own weights or with packed ones."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from moekit import _core
from moekit.torch import _cuda, _ops
from moekit.torch._engine import Batch, Gpu, engine_of, stream_of
from moekit.torch._packed import Packed, PackedTensor
from moekit.torch._slot import FLOAT_FORMATS, Slot, readable

# With matrix units, PyTorch is the faster from about this many rows.
_MOST_ROWS = 16 if torch.cpu._is_amx_tile_supported() else _core.LARGEST_WIDTH


class PackedMatrix(Packed):
    """The weight of a linear layer. Its second stand-in is the transpose of the first."""

    slots = (Slot("weight"), Slot("weight", transposed=True))
    layer: _core.Dense

    def __init__(self, layer: _core.Dense, gpu: Gpu) -> None:
        self.layer, self._gpu = layer, gpu
        (self.outputs, self.inputs), _, _, self.weights, self._group, _ = layer.specs()["weight"]

    @classmethod
    def of(cls, shape: Any, weights: str, group: int, values: Any, gpu: Gpu) -> Self:
        """`values` are floats or the format's words, in main memory."""
        with stream_of(gpu):
            layer = _core.Dense.create(shape[1], shape[0], weights, group, gpu is not None)
            layer.write("weight", values, torch.get_num_threads())
        return cls(layer, gpu)

    def __reduce__(self) -> Any:
        fields = (self.outputs, self.inputs), self.weights, self._group
        return PackedMatrix.of, (*fields, self.words()["weight"], None)

    def _create(self, values: dict[str, Any], gpu: Gpu) -> None:
        shape = self.outputs, self.inputs
        self.layer = self.of(shape, self.weights, self._group, values["weight"], gpu).layer
        self._gpu = gpu

    def multiply(self, x: Tensor, turned: bool, dtype: torch.dtype) -> Tensor:
        """x @ W.T or, `turned`, x @ W."""
        y = x.new_empty((*x.shape[:-1], self.inputs if turned else self.outputs), dtype=dtype)
        self.move(gpu := _cuda.gpu_of(x))
        if gpu is None:
            self.layer.multiply(to_dlpack(x), to_dlpack(y), turned, torch.get_num_threads(), None)
            return y
        with stream_of(gpu) as stream:
            self.layer.multiply(_cuda.export(x.contiguous()), _cuda.export(y), turned, 1, stream)
        return y


@torch.library.custom_op("moekit::packed_product", **_ops.OPTIONS)
def _packed_product(
    x: Tensor, handle: Tensor, turned: bool, width: int, dtype: torch.dtype
) -> Tensor:
    matrix: Any = engine_of(handle)
    return matrix.multiply(x, turned, dtype)


@_packed_product.register_fake
def _(x: Tensor, handle: Tensor, turned: bool, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.handle, ctx.turned, *_ = inputs
    ctx.width, ctx.dtype = x.shape[-1], x.dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grad_x = _packed_product(grad, ctx.handle, not ctx.turned, ctx.width, torch.float32)
    return grad_x.to(ctx.dtype), None, None, None, None


_packed_product.register_autograd(_backward, setup_context=_save)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.dtype = weight.dtype
        return _multiply(x, weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.to(ctx.dtype)
        grad_x = None if weight is None else _linear(grad, weight.t(), None)
        if x is None:
            return grad_x, None, None
        rows, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        return grad_x, _linear(grad.t().contiguous(), rows.to(ctx.dtype).t(), None), None


def _multiply(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    y = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)
    _core.multiply(to_dlpack(x), to_dlpack(weight), to_dlpack(y), torch.get_num_threads())
    return y


def _gains(x: Tensor, weight: Tensor) -> bool:
    """Whether the core can take an unpacked weight, and is the faster."""
    if not (x.is_cpu and weight.is_cpu) or _ops.is_observed((x, weight)) or _ops.is_transformed():
        return False
    if weight.dtype not in FLOAT_FORMATS or weight.dtype == torch.float32:
        return False
    return (
        x.dtype == weight.dtype
        and x.layout == weight.layout == torch.strided
        and x.shape[-1:] == weight.shape[1:]
        and 0 < x.numel() <= _MOST_ROWS * weight.shape[1]
        and 0 < min(weight.shape) <= max(weight.shape) <= _core.LARGEST_WIDTH
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = _ops.autocast_type(x) or x.dtype
    # Sums that still need their bias are not rounded.
    sums = dtype if bias is None and dtype == torch.bfloat16 else torch.float32
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if type(weight) is PackedTensor:
        x = readable(x)
        if needs_grad or _ops.is_observed((x,)) or _ops.is_transformed():
            _ops.admit(weight.handle, [weight], Batch(x))
            y = _packed_product(x, weight.handle, False, weight.shape[0], sums)
        else:
            y = weight.engine.multiply(x, False, sums)
    elif dtype == x.dtype and _gains(x, weight):
        y = (_Product.apply if needs_grad else _multiply)(readable(x), weight, sums)
    else:
        return nn.functional.linear(x, weight, bias)
    if bias is not None:
        y = y + bias
    return y if y.dtype == dtype else y.to(dtype)


class Linear(nn.Linear):
    """`nn.Linear`, on moekit's kernels where they are faster or the weight is packed."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)
