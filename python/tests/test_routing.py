"""Routing from Python: bare logits, replay, state, and experts on the caller's routing."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.torch import Experts, MoE

X = torch.randn(3, 5, 24, generator=torch.Generator().manual_seed(0))


def with_router(config, name, **options):
    return config | {"router": {"type": name, "top_k": 2} | options}


def test_bare_logits_give_experts_and_weights(config):
    logits = X[..., :8]
    ids, weights, _ = moekit.route_logits(logits, {"top_k": 3, "scale": 2})
    best = logits.topk(3)
    assert (ids == best.indices.numpy()).all()
    assert_close(torch.from_numpy(weights), 2 * best.values.softmax(-1))
    assert moekit.route_logits(logits.bfloat16(), {"top_k": 3}).ids.shape == (3, 5, 3)
    layer = moekit.MoELayer(with_router(config, "sigmoid_aux_free"))
    layer.set_parameter("router.selection_bias", np.arange(8) * 2)
    assert (np.sort(layer.route(logits=logits).ids) == [6, 7]).all()
    with pytest.raises(ValueError, match=r"logits is \[15, 24\], but must be \[15, 8\]"):
        layer.route(logits=X)
    with pytest.raises(ValueError, match="top_k"):
        moekit.route_logits(logits, {"top_k": 9})


def test_last_routing_is_of_the_latest_pass(config):
    layer = moekit.MoELayer(config)
    assert layer.last_routing.ids.shape == (0, 2)
    layer(X[0], training=True)
    layer(X[1], top_k=3)
    assert (layer.last_routing.ids == layer.route(X[1], top_k=3).ids).all()
    layer.backward(X[0])  # Of the training pass.
    module = MoE(layer).eval()
    with torch.no_grad():
        module(X[2])
    assert (module.last_routing.ids == module.route(X[2]).ids).all()
    assert copy.deepcopy(module)(X).shape == copy.deepcopy(layer)(X).shape


def test_a_router_in_pytorch_on_experts_equals_the_layer(config):
    whole, experts = MoE(config), Experts(config)
    assert not experts.load_state_dict(whole.state_dict(), strict=False).missing_keys
    x, weight = X.clone().requires_grad_(), whole.router.weight.detach().requires_grad_()
    best = (x @ weight.T).topk(2)
    y = experts(x, best.indices, best.values.softmax(-1))
    assert_close(y, whole(x))
    found = torch.autograd.grad(y.square().sum(), [x, weight, *experts.parameters()])
    inputs = [x, whole.router.weight, *whole.experts.parameters()]
    assert_close(found, torch.autograd.grad(whole(x).square().sum(), inputs))
    assert experts.lifetime_load.counts.sum() == 30
    assert_close(experts.freeze()(x, best.indices, best.values.softmax(-1)), y)
    assert not experts(x, best.indices * 0 - 1, best.values).any()
    with pytest.raises(ValueError, match=r"ids is \[5, 2\]"):
        experts(x, best.indices[0], best.values[0])
    with pytest.raises(ValueError, match="no shared_experts"):
        Experts(config | {"shared_experts": {"count": 1}})


def test_replay_takes_the_given_experts_and_trains_the_router(config):
    module = MoE(config)
    ids = torch.tensor([[7, 0], [3, -1], [1, 2], [5, 4], [6, 0]])
    y = module(X[0], replay=ids)
    assert (np.sort(module.last_routing.ids) == np.sort(ids)).all()
    assert_close(torch.from_numpy(module.to_layer()(X[0], replay=ids)), y)
    y.sum().backward()
    assert module.router.weight.grad[7].any() and not module.router.weight.grad[3].any()
    with pytest.raises(ValueError, match=r"replay.* expert 8"):
        module(X[0], replay=ids + 1)
    with pytest.raises(ValueError, match=r"replay.* is \[4\]"):
        module(X[0], replay=ids[1:])


def test_sequence_offsets_divide_packed_rows(config):
    module = MoE(with_router(config, "batch_aware", keep=1), sequence_balance_loss=1)
    expected = module(X, return_auxiliary_loss=True)
    y, loss = module(X.flatten(0, 1), sequence_offsets=[0, 5, 10, 15], return_auxiliary_loss=True)
    assert_close((y.view_as(X), loss), expected)
    layer = module.to_layer()
    assert_close(torch.from_numpy(layer(X.flatten(0, 1), sequence_offsets=[0, 5, 10, 15])), y)
    with pytest.raises(ValueError, match="must rise from 0 to the 15"):
        layer(X, sequence_offsets=[0, 5])


def test_state_carries_a_sequence_from_pass_to_pass(config):
    layer = moekit.MoELayer(with_router(config, "cache_aware", strength=0.5))
    resident = np.arange(8) % 2
    whole, state = layer.new_state(3), layer.new_state(3)
    expected = layer(X, state=whole, resident=resident)
    assert (expected != layer(X)).any()
    steps = [layer(X[:, t : t + 1], state=state, resident=resident) for t in range(5)]
    assert (np.concatenate(steps, 1) == expected).all() and (state == whole).all()

    module, x = MoE(layer), X.clone().requires_grad_()
    before, after = module.new_state(3), module.new_state(3)
    checkpoint(module, x, state=before, next_state=after, use_reentrant=False).sum().backward()
    assert_close(after, torch.from_numpy(whole))
    with pytest.raises(RuntimeError, match="separate next_state"):
        checkpoint(module, x, state=before, use_reentrant=False).sum().backward()
    assert_close(before, after)


def test_a_checkpointed_pass_is_observed_once(config):
    def thresholds(run):
        torch.manual_seed(0)
        module = MoE(with_router(config, "quantile"))
        run(module, X[0].clone().requires_grad_()).sum().backward()
        module(X[1]).sum().backward()
        module.eval()(X[2])
        module.update_router()
        return module.router.thresholds

    expected = thresholds(lambda module, x: module(x))
    assert expected.any()
    assert torch.equal(thresholds(lambda m, x: checkpoint(m, x, use_reentrant=False)), expected)


def test_a_routers_own_parameters_train(config):
    module = MoE(with_router(config, "cosine", dimensions=5))
    router, experts = module.router, Experts(module.to_layer())
    module(X).square().sum().backward()
    unit = torch.nn.functional.normalize
    logits = unit(X @ router.weight.T, dim=-1) @ unit(router.embeddings).T
    best = (logits / router.log_temperature.exp()).topk(2)
    loss = experts(X, best.indices, best.values.softmax(-1)).square().sum()
    expected = torch.autograd.grad(loss, list(router.parameters()))
    assert_close(tuple(p.grad for p in router.parameters()), expected, atol=1e-4, rtol=1e-4)
