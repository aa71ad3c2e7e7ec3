"""moekit.torch.MoE."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.torch import MoE, update_routers
from moekit.torch._engine import Pass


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


def tapes():
    gc.collect()
    return sum(type(each) is Pass for each in gc.get_objects())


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
def test_every_router_learns_with_frozen_experts(config, x, router):
    """The target is the same layer's output with other weights in its router."""
    options = {"jitter": 0.5} if router == "sparse_mixer" else {}  # Or every weight is 1.
    moe = MoE(with_router(config, router, normalize=False, **options))
    moe.experts.requires_grad_(False)
    for parameter in moe.router.parameters():
        parameter.data.mul_(1.5)
    target = moe.eval()(x, token_ids=torch.arange(8)).detach()
    for parameter in moe.router.parameters():
        parameter.data.div_(1.5)
    optimizer = torch.optim.Adam(moe.router.parameters(), 0.003)
    errors = []
    for _ in range(60):
        errors.append((moe.eval()(x, token_ids=torch.arange(8)) - target).square().mean())
        y, _ = moe.train()(x, token_ids=torch.arange(8), return_auxiliary_loss=True)
        gradients(moe, x, (y - target).square().mean())
        optimizer.step()
    assert min(errors) < errors[0] / 2
    update_routers(moe)
    assert (moe.window_load.tokens, moe.lifetime_load.tokens) == (0, 480)


def test_a_routers_penalty_scales_with_the_loss(config, x):
    moe = MoE(with_router(config, "relu"))

    def scaled(factor, share=1):
        y, penalty = moe(x, return_auxiliary_loss=True)
        return [g / factor for g in gradients(moe, x, factor * (y.sum() + share * penalty))]

    assert_close(scaled(1024), scaled(1))
    assert not torch.equal(scaled(1, share=1e6)[0], scaled(1, share=0)[0])
    with pytest.raises(ValueError, match="return_auxiliary_loss"):
        moe(x)


def test_every_pass_reads_the_weights_as_they_are(config, x):
    moe = MoE(config)
    alias = np.from_dlpack(moe.experts.down.detach())
    before = moe(x)
    alias *= 2
    assert_close(moe(x), 2 * before)
    moe.experts.down.data = moe.experts.down.data[:1].expand(8, -1, -1)
    moe.experts.gate_up.data = moe.experts.gate_up.data.mT.contiguous().mT
    assert_close(moe(x), formula(moe, x)[0])
    with torch.inference_mode():
        moe = MoE(config)
        assert_close(moe(x), formula(moe, x)[0])


def test_backward_uses_the_weights_of_its_own_pass(config, x):
    moe, other = MoE(config), MoE(config)
    expected = gradients(moe, x, moe(x).sum())
    y = moe(x)
    assert_close(torch.func.functional_call(moe, other.state_dict(), x), other(x))
    assert_close(gradients(moe, x, y.sum()), expected, atol=0, rtol=0)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copied: copied):
        y = moe(x)
    assert_close(gradients(moe, x, y.sum()), expected, atol=0, rtol=0)
    residual = x.clone()
    residual += moe(residual)  # The input may change, but not the weights.
    assert_close(gradients(moe, x, (residual - x).sum()), expected)
    y = moe(x)
    moe.experts.down.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_pruning_and_parametrisations_apply(config, x):
    moe, other = MoE(config), MoE(config)
    for module in moe, other:
        prune.l1_unstructured(module.experts, "down", 0.5)
        parametrizations.weight_norm(module.router)
    other.load_state_dict(moe.state_dict())
    assert_close(gradients(other, x, other(x).sum()), gradients(moe, x, formula(moe, x)[0].sum()))


def test_threads_share_a_module(config, x):
    moe = MoE(config)
    expected = gradients(moe, x, moe(x).sum())

    def passes(_):
        return torch.autograd.grad(moe(x).sum(), [x, *moe.parameters()])

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(passes, range(40))), [expected] * 40, atol=0, rtol=0)
    assert moe.lifetime_load.tokens == 41 * 8


def test_a_daemon_thread_may_be_in_a_call_at_exit(config, python):
    python(f"""
        import threading, moekit, numpy
        layer, x, started = moekit.MoELayer({config}), numpy.ones((64, 24), "f"), threading.Event()
        def serve():
            while True:
                layer(x), started.set()
        threading.Thread(target=serve, daemon=True).start()
        started.wait()
    """)


def exported(moe, x):
    torch.export.save(torch.export.export(moe, (x,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [exported, lambda moe, x: make_fx(moe)(x)])
def test_a_trace_computes_the_layer(config, x, trace):
    moe = MoE(config).eval()
    with torch.no_grad():
        traced = trace(moe, torch.randn_like(x))
    assert_close(traced(x), moe(x))
    assert_close(torch.autograd.grad(traced(x).sum(), x), torch.autograd.grad(moe(x).sum(), x))


def test_derivatives_that_we_lack_are_refused(config, x):
    moe = MoE(config).requires_grad_(False)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(moe, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        moe(forward_ad.make_dual(x.detach(), x.detach()))
    (slope,) = torch.autograd.grad(moe(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (slope + x).sum().backward()


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_frozen_layer_keeps_its_values_and_passes_gradients(config, x, weights):
    moe = MoE(with_router(config, "sigmoid_aux_free") | {"shared_experts": {"count": 1}})
    experts = config["experts"] | {"weights": weights or "f32"}
    layer = moekit.MoELayer(moe.config | {"experts": experts})
    for name, values in moe.state_dict().items():
        layer.set_parameter(name, values)
    original = weakref.ref(moe.experts.down)
    y = moe.freeze(weights)(x)
    assert original() is None and not any(p.requires_grad for p in moe.parameters())
    assert np.array_equal(y.detach(), layer(x.detach()))
    floats = MoE(layer)
    ours, exact = (torch.autograd.grad(m(x).sum(), x)[0] for m in (moe, floats))
    # int4's kernels round by 0.6% with VNNI and 1.2% on AVX2; the format itself by ten times that.
    assert (ours - exact).norm() < (0.03 if weights else 1e-5) * exact.norm()
    for other in copy.deepcopy(moe), MoE(moe.to_layer(), frozen=True):
        assert torch.equal(other(x), y)


def test_selection_bias_stays_f32():
    router = {"type": "sigmoid_aux_free", "top_k": 1, "bias_update_rate": 0.001}
    config = {"d_model": 4, "router": router, "experts": {"count": 2, "hidden": 4}}
    x = torch.zeros(3, 4, dtype=torch.bfloat16)
    first = MoE(config)
    first.router.selection_bias.copy_(torch.tensor([7.0, 7.01]))
    moe = MoE(config).to(torch.bfloat16)
    moe.load_state_dict({k: v.bfloat16() for k, v in first.state_dict().items()}, assign=True)
    assert moe.router.selection_bias.dtype == torch.float32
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
    assert not tapes()
    assert_close(gradients(moe, x, y.square().sum()), expected, atol=0, rtol=0)
    moe.eval()(x)
    assert moe.window_load.counts.sum() == 16
    assert moe.window_load.counts.tolist() == plain.window_load.counts.tolist()
    assert not torch.equal(plain(x), plain(x))


def test_activations_and_spare_gradients_are_freed(config, x):
    moe = MoE(config | {"d_model": 24, "experts": {"count": 3, "hidden": 5}})
    y, spares = moe(x), weakref.ref(moe._handle.engine._pool)
    assert tapes() == 1
    y.sum().backward()
    assert not tapes()
    del moe, y
    assert spares() is None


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
    for moe in MoE(stored), MoE.from_pretrained(folder), MoE.from_pretrained(folder, frozen=True):
        layer = moe.to_layer()
        for name in stored.shapes:
            assert (layer.get_parameter(name) == stored.get_parameter(name)).all()


def test_what_would_be_ignored_or_cut_short_is_refused(config, x):
    for message, call in {
        "float64": lambda moe: moe(x.double()),
        "meta": lambda moe: moe.to("meta")(x),
        "must be": lambda moe: moe(x[..., :5]),
        "0 for padding": lambda moe: moe(x, mask=torch.tensor([0] * 6 + [-10000] * 2)),
        "32 bits": lambda moe: moe(x, token_ids=torch.arange(8) + 2**32),
        "process_group": lambda moe: MoE(moe.config, combine="rows"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call(MoE(config))
