"""A model's linear layers on moekit's kernels."""

import copy

import pytest
import torch
from test_transformers import TOKENS, assert_near, results, tiny
from torch import nn
from torch.testing import assert_close

import moekit
from moekit import _core
from moekit.torch._dense import convert
from moekit.torch._packed import PackedTensor


def pair(dtype, dense=None, bias=True):
    torch.manual_seed(0)
    layer = nn.Linear(70, 133, bias).to(dtype)
    stock = copy.deepcopy(layer).double()
    convert(layer, dense, unpacks=True)
    return layer, stock


def both_passes(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    y.backward(torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype))
    grads = {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}
    return {name: t.double() for name, t in (grads | {"y": y, "x": x.grad}).items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(70,), (1, 1, 70), (3, 5, 70), (300, 70), (0, 70)])
def test_values_and_gradients_are_pytorchs(dtype, bias, shape):
    layer, stock = pair(dtype, bias=bias)
    x = torch.randn(*shape, 2).to(dtype)[..., 0]
    assert layer(x).dtype == dtype
    assert_near(both_passes(layer, x), both_passes(stock, x.double()), 0.01)


def test_the_core_runs_them_and_sees_each_change(monkeypatch):
    calls, multiply = [], _core.multiply
    monkeypatch.setattr(_core, "multiply", lambda *args: calls.append(multiply(*args)))
    (layer, _), x = pair(torch.bfloat16, bias=False), torch.randn(4, 70).bfloat16()
    before = layer(x)
    layer.weight.data.mul_(2)
    assert torch.equal(layer(x), 2 * before)
    assert len(calls) == 2


def test_transforms_and_second_derivatives_still_work():
    layer, stock = pair(torch.bfloat16)
    x = torch.randn(4, 70).bfloat16()

    def derivatives(module, x):
        x = x.detach().requires_grad_()
        (grad,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        second = torch.autograd.grad(grad.sum(), module.weight)[0]
        tangent = torch.func.jvp(module, (x,), (x,))[1]
        return {"second": second, "jvp": tangent, "vmap": torch.vmap(module)(x)}

    assert_near(derivatives(layer, x), derivatives(stock, x.double()), 0.03)


@pytest.mark.parametrize("dense", ["f32", "int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_packed_layer_is_frozen_and_has_the_gradients_of_its_values(dense, dtype):
    layer, stock = pair(dtype, dense)
    stock.weight.requires_grad_(False).copy_(layer.state_dict()["weight"])
    x = torch.randn(3, 5, 70).to(dtype)
    assert_near(both_passes(layer, x), both_passes(stock, x.double()), 0.03)
    assert_close(x @ layer.weight.T, x @ stock.weight.to(dtype).T)
    assert_close(nn.functional.linear(x, layer.weight), x @ stock.weight.to(dtype).T)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="packed and frozen"):
        layer.weight.t().mul_(2)


def test_a_model_keeps_its_routers_and_embeddings_and_compiles():
    stock = tiny("qwen2_moe", tie_word_embeddings=True)
    model = moekit.accelerate(copy.deepcopy(stock), dense="f32")
    packed = {k.split(".")[-2] for k, v in model.named_parameters() if isinstance(v, PackedTensor)}
    projections = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert packed == projections | {"experts", "lm_head"}
    found = results(model)
    assert_near({"logits": found["logits"]}, {"logits": stock(TOKENS).logits})
    model.compile(fullgraph=True, backend="aot_eager")
    assert_near(results(model), found)


def test_dense_may_be_left_alone_and_is_checked_first():
    model = tiny("mixtral")
    for wrong, error in ("int3", ValueError), (True, TypeError):
        with pytest.raises(error, match=r"int3|dense must be"):
            moekit.accelerate(model, dense=wrong)
    assert all(type(p) is nn.Parameter for p in model.parameters())
    assert type(moekit.accelerate(model, dense=False).lm_head) is nn.Linear
