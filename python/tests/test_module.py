"""moekit.torch.MoE."""

import copy
import gc
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.torch import MoE, _ops, update_routers


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 4, 24, requires_grad=True)


def with_router(config, name, **options):
    return config | {"router": config["router"] | {"type": name} | options}


def formula(moe, x):
    logits = x @ moe.router.weight.T
    weights, ids = logits.topk(2)
    gate, up = torch.einsum("...koh,...h->...ko", moe.experts.gate_up[ids], x).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up
    y = torch.einsum("...k,...khi,...ki->...h", weights.softmax(-1), moe.experts.down[ids], hidden)
    return y, logits


def gradients(moe, x, loss):
    moe.zero_grad()
    x.grad = None
    loss.backward()
    return [x.grad] + [parameter.grad for parameter in moe.parameters()]


def test_output_loss_and_gradients_match_autograd(config, x):
    moe = MoE(config, z_loss=0.1)
    y, loss = moe(x, return_auxiliary_loss=True)
    expected, logits = formula(moe, x)
    expected_loss = 0.1 * logits.logsumexp(-1).square().mean()
    assert_close((y, loss), (expected, expected_loss))
    assert_close(
        gradients(moe, x, y.square().sum() + 3 * loss),
        gradients(moe, x, expected.square().sum() + 3 * expected_loss),
    )
    with pytest.raises(ValueError, match="return_auxiliary_loss"):
        moe(x)


@pytest.mark.parametrize("router", moekit.routers())
def test_every_router_learns(config, x, router):
    moe = MoE(with_router(config, router) | {"shared_experts": {"count": 1}})
    optimizer = torch.optim.Adam(moe.parameters(), 0.02)
    losses = []
    for _ in range(40):
        losses.append((moe(x, token_ids=torch.arange(8)) - x).square().mean())
        gradients(moe, x, losses[-1])
        optimizer.step()
        update_routers(moe)
    assert losses[-1] < losses[0] / 5
    assert (moe.window_load.tokens, moe.lifetime_load.tokens) == (0, 320)


def step(optimizer):
    def change(weight):
        weight.grad = torch.ones_like(weight)
        optimizer([weight]).step()

    return change


CHANGES = {
    "in place": lambda w: w.detach().mul_(2),
    "through data": lambda w: w.data.mul_(2),
    "one value through data": lambda w: w.data[:, 3, 5].fill_(9),
    "new data": lambda w: setattr(w, "data", w.data * 2),
    "another view": lambda w: setattr(w, "data", w.data[:1].expand_as(w)),
    "through numpy": lambda w: w.detach().numpy().fill(0.5),
    "fused optimizer": step(lambda p: torch.optim.AdamW(p, 0.1, fused=True)),
    "foreach optimizer": step(lambda p: torch.optim.SGD(p, 0.1, foreach=True)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("memory", ["own", "shared", "file"])
def test_packed_weights_are_never_stale(config, x, change, memory, tmp_path):
    moe, twin = MoE(config), MoE(config)
    if memory == "shared":
        moe.share_memory()
    if memory == "file":
        safetensors.torch.save_file(moe.state_dict(), tmp_path / "file")
        moe.load_state_dict(safetensors.torch.load_file(tmp_path / "file"), assign=True)
    twin.experts.down = moe.experts.down
    for _ in range(2):
        for module in (moe, twin):
            assert_close(module(x), formula(module, x)[0])
        CHANGES[change](moe.experts.down)


@pytest.mark.parametrize("alias", [lambda w: w.data, lambda w: w.detach().numpy()])
def test_writes_through_an_old_alias_are_seen(config, x, alias):
    moe = MoE(config)
    values = alias(moe.experts.down)
    before = moe(x)
    values *= 2
    assert_close(moe(x), 2 * before)


def test_unchanged_weights_are_not_read_again(config, x, monkeypatch):
    moe = MoE(config)
    moe(x).sum().backward()
    monkeypatch.setattr(moe._engine, "_refresh", lambda *_: pytest.fail("repacked"))
    moe.state_dict()
    moe(x).sum().backward()


def test_backward_is_refused_only_after_a_real_change(config, x):
    moe = MoE(config)
    y = moe(x).sum()
    moe.experts.down.data.mul_(1)
    (y + moe(x).sum()).backward(retain_graph=True)
    moe.experts.down.data.mul_(2)
    moe(x)
    with pytest.raises(RuntimeError, match="weights have changed"):
        y.backward()


def test_selection_bias_stays_f32():
    config = {
        "d_model": 4,
        "router": {"type": "sigmoid_aux_free", "top_k": 1, "bias_update_rate": 0.001},
        "experts": {"count": 2, "hidden": 4},
    }
    x = torch.zeros(3, 4, dtype=torch.bfloat16)
    first = MoE(config)
    first.router.selection_bias.copy_(torch.tensor([7.0, 7.01]))
    moe = MoE(config).to(torch.bfloat16)
    moe.load_state_dict(first.to(torch.bfloat16).state_dict())
    assert moe.experts.down.dtype == torch.bfloat16
    assert moe.route(x).ids.tolist() == [[1]] * 3

    moe.router.selection_bias.copy_(torch.tensor([1.0, 5.0]))
    for _ in range(100):
        moe(x)
        assert moe.update_router() == 2
    assert_close(moe.router.selection_bias, torch.tensor([1.1, 4.9]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_routes_alike_and_counts_once(config, x, reentrant):
    plain = MoE(with_router(config, "noisy_top_k"))
    plain.router.weight.data.mul_(1e-3)  # Near ties, which the noise decides.
    moe = copy.deepcopy(plain)
    torch.manual_seed(1)
    expected = gradients(plain, x, plain(x).square().sum())
    torch.manual_seed(1)
    y = checkpoint(moe, x, use_reentrant=reentrant)
    assert not _ops._tapes
    assert_close(gradients(moe, x, y.square().sum()), expected, atol=0, rtol=0)
    moe.eval()(x)
    assert moe.window_load.counts.sum() == 16
    assert moe.window_load.counts.tolist() == plain.window_load.counts.tolist()
    assert not torch.equal(plain(x), plain(x))


def test_activations_are_freed_with_the_graph(config, x):
    gc.collect()
    y = MoE(config)(x)
    assert len(_ops._tapes) == 1
    y.sum().backward()
    assert not _ops._tapes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_narrow_parameters(config, x, dtype):
    moe = MoE(config)
    narrow = copy.deepcopy(moe).to(dtype)
    expected = gradients(moe, x, moe(x).sum())
    with torch.autocast("cpu", dtype):
        y = moe(x)
    assert y.dtype == dtype
    assert_close(gradients(moe, x, y.sum()), expected, atol=0.1, rtol=0.05)
    found = gradients(narrow, x, narrow(x.to(dtype)).sum())
    assert_close(found, expected, atol=0.1, rtol=0.05, check_dtype=False)


def test_frozen_parameters_padding_and_no_tokens(config, x):
    moe = MoE(config)
    moe.experts.gate_up.requires_grad_(False)
    mask = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]])
    expected = gradients(moe, x, (formula(moe, x)[0] * mask[..., None]).sum())
    assert_close(gradients(moe, x, moe(x, mask).sum()), expected)
    assert moe.window_load.tokens == 5
    gradients(moe, x, moe(x[:0]).sum())
    assert not moe.experts.down.grad.any()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiles_without_a_graph_break(config, x, checkpointed):
    moe = MoE(with_router(config, "sigmoid_aux_free"))

    def loss(x):
        return (checkpoint(moe, x, use_reentrant=False) if checkpointed else moe(x)).square().sum()

    compiled = torch.compile(
        loss, fullgraph=True, backend="aot_eager" if checkpointed else "inductor"
    )
    for _ in range(2):
        assert_close(gradients(moe, x, compiled(x)), gradients(moe, x, loss(x)))
        assert moe.window_load.tokens == 16
        moe.experts.down.data.mul_(2)
        moe.update_router()


def test_copies_and_conversions_are_independent(config, x):
    moe = MoE(config)
    y = moe(x)
    copies = [copy.deepcopy(moe), pickle.loads(pickle.dumps(moe)), MoE(moe.to_layer())]
    moe.experts.down.data.zero_()
    for other in copies:
        assert torch.equal(other(x), y)
    assert moe.lifetime_load.tokens == 8
    assert not torch.equal(MoE(config).router.weight, MoE(config).router.weight)


def test_inference_mode(config, x):
    with torch.inference_mode():
        moe = MoE(config).eval()
        moe(x)
        moe.experts.down.mul_(2)
        assert_close(moe(x), formula(moe, x)[0])


def test_other_types_and_devices_are_refused(config, x):
    with pytest.raises(TypeError, match="float64"):
        MoE(config)(x.double())
    with pytest.raises(TypeError, match="meta"):
        MoE(config).to("meta")(x)
    with pytest.raises(ValueError, match="must be"):
        MoE(config)(x[..., :5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reused_gradient_memory_holds_nothing_old(config, x, dtype):
    moe = MoE(config | {"experts": {"count": 8, "hidden": 8192}}).to(dtype)
    expected = copy.deepcopy(gradients(moe, x, moe(x[0, :1]).sum()))
    kept = gradients(moe, x, moe(x[0, :1]).sum())
    gradients(moe, x, moe(x).sum())
    assert_close(gradients(moe, x, moe(x[0, :1]).sum()), expected, atol=0, rtol=0)
    assert_close(kept, expected, atol=0, rtol=0)


@pytest.mark.parametrize("case", ["deepseek_v3-fp8", "deepseek_v3-int4"])
def test_quantised_checkpoints_keep_their_values(case):
    folder = Path(__file__).parents[2] / "tests/pretrained/cases" / case
    stored = moekit.MoELayer.from_pretrained(folder)
    for moe in MoE(stored), MoE.from_pretrained(folder):
        layer = moe.to_layer()
        for name in stored.shapes:
            assert (layer.get_parameter(name) == stored.get_parameter(name)).all()


def test_what_would_be_ignored_or_cut_short_is_refused(config, x):
    with pytest.raises(ValueError, match="process_group"):
        MoE(config, combine="rows")
    with pytest.raises(ValueError, match="32 bits"):
        MoE(with_router(config, "hash"))(x, token_ids=torch.arange(8) + 2**32)
