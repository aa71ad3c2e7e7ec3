"""Replacing, recording, comparing and pruning the routers of tiny transformers models."""

import copy

import numpy as np
import pytest
import torch
from test_transformers import FAMILIES, TOKENS, assert_near, results, tiny
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import moekit
from moekit.torch import MoE, replace_routers, router_loss, update_routers
from moekit.torch._blocks import blocks_of, caches_in

GROUPED = {"n_group": 4, "topk_group": 2}


def biased(family, *arguments, **changes):
    model = tiny(family, *arguments, **changes)
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias")):
            buffer.normal_(std=0.2)
    return model


def routed(model, router):
    replace_routers(model, router)
    return model


@pytest.mark.parametrize(
    "family, changes",
    [
        *((family, {}) for family in FAMILIES),
        ("deepseek_v3", GROUPED),
        ("deepseek_v2", GROUPED | {"topk_method": "group_limited_greedy"}),
    ],
)
def test_our_router_gives_the_models_own_logits_and_gradients(family, changes):
    expected = results(biased(family, **changes))
    assert_near(results(routed(biased(family, **changes), {"capacity": 99})), expected)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "ernie4_5_moe", "gpt_oss"])
def test_top_k_matches_transformers_with_that_setting(family):
    expected = biased(family, num_experts_per_tok=4)(
        TOKENS, labels=TOKENS, output_router_logits=True
    )
    for router in {"top_k": 4}, {"top_k": 4, "type": "cache_aware"}:
        model = moekit.accelerate(biased(family), router=router)
        found = model(TOKENS, labels=TOKENS, output_router_logits=True)
        for name in ("logits", "loss", "aux_loss", "router_logits"):
            assert_close(found.get(name), expected.get(name), atol=1e-3, rtol=1e-4)
        assert model.config.num_experts_per_tok == 4


@pytest.mark.parametrize("name", moekit.routers())
def test_every_router_trains_under_checkpointing_and_generates(name):
    mask = torch.ones_like(TOKENS)
    mask[1, :3] = 0

    def gradients(checkpointing):
        model = routed(tiny("qwen3_moe", "moekit"), name).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        losses = [model(ids, mask, labels=ids).loss for ids in (TOKENS, TOKENS.flip(1))]
        sum(losses).backward()
        update_routers(model)
        grads = {key: p.grad for key, p in model.named_parameters()}
        return model.eval(), grads | dict(model.named_buffers())

    model, expected = gradients(False)
    assert all(
        grad.any() for key, grad in expected.items() if ".gate." in key and "table" not in key
    )
    assert_close(gradients(True)[1], expected)
    options = {"attention_mask": mask, "max_new_tokens": 2, "num_beams": 2}
    assert_close(
        copy.deepcopy(model).generate(TOKENS, **options), model.generate(TOKENS, **options)
    )


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_stock_experts_skip_a_ragged_routers_unused_slots(implementation):
    expected = routed(tiny("mixtral", "moekit"), "relu")(TOKENS).logits
    found = routed(tiny("mixtral", implementation), "relu")(TOKENS).logits
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_routers_own_loss_joins_the_models():
    router = {"type": "relu", "initial_penalty": 0.1}
    model = routed(tiny("mixtral"), router)
    plain = model(TOKENS, labels=TOKENS).loss
    assert_close(model.train()(TOKENS, labels=TOKENS).loss, plain + router_loss(model))
    assert router_loss(model) > 0.01 and router_loss(model).requires_grad


def test_state_follows_the_cache_and_residency_reaches_the_router():
    model = routed(tiny("granitemoe"), {"type": "cache_aware", "strength": 0.5})
    free = model(TOKENS).logits
    for block in blocks_of(model):
        block.experts.resident = lambda: np.arange(8) < 3
    whole = model(TOKENS).logits
    assert not torch.allclose(whole, free, atol=1e-3)
    cache = caches_in(model(TOKENS[:, :4]))
    model(TOKENS.flip(1))  # Another conversation in between.
    rest = model(TOKENS[:, 4:], **cache)
    assert_close(rest.logits, whole[:, 4:], atol=1e-4, rtol=1e-4)
    states = next(iter(cache.values())).moekit_router_states
    assert [state[:, 1].tolist() for state in states.values()] == [[9, 9], [9, 9]]


def test_cache_aware_reads_less_of_a_paged_model_which_cannot_be_pruned(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    whole = sum(p.nbytes for key, p in tiny("mixtral").named_parameters() if ".experts." in key)
    misses = []
    for router in None, {"type": "cache_aware", "strength": 10}:
        model = moekit.load_model(tmp_path, router=router, memory=whole * 3 // 4)
        moekit.compare(model, [], torch.arange(64), decode=True)
        misses.append(moekit.paging_stats(model).misses)
    assert misses[1] < misses[0] / 2
    with pytest.raises(ValueError, match="paged"):
        moekit.prune(moekit.load_model(tmp_path, memory=whole // 2), 6, TOKENS)


def test_a_pruned_quantised_model_keeps_its_bits(tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path)
    model = moekit.load_model(tmp_path, "int4")
    block = blocks_of(model)[0]
    before = block.experts.down_proj.clone()
    kept = moekit.prune(model, 6, TOKENS).kept_experts[block.name]
    assert torch.equal(block.experts.down_proj.clone(), before[kept])
    model.save_pretrained(tmp_path / "pruned")
    assert_close(moekit.load_model(tmp_path / "pruned")(TOKENS).logits, model(TOKENS).logits)


def test_a_refused_router_changes_nothing():
    model = biased("deepseek_v3", **GROUPED)
    expected, text = model(TOKENS).logits, repr(model)
    for router, message in [
        ({"top_k": 5}, "leaves 4 experts"),
        ({"top_k": 3, "scael": 2}, 'did you mean "scale"'),
        ({"top_k": 3, "logit_cap": 2}, "computes the logits"),
        ({"type": "cosine", "dimensions": 3}, r"router.weight of \[3, 32\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            moekit.accelerate(model, router=router)
    with pytest.raises(ValueError, match="int3"):
        moekit.accelerate(model, "int3", router={"top_k": 1})
    assert torch.equal(model(TOKENS).logits, expected) and repr(model) == text


def test_record_routing_gives_each_tokens_experts(config):
    model, mask = tiny("mixtral"), torch.ones_like(TOKENS)
    mask[0, :2] = 0
    with moekit.record_routing(model) as trace:
        logits = model(TOKENS, mask, output_router_logits=True).router_logits
        model(TOKENS[:1, :3])
    model(TOKENS)
    for (name, routing), layer_logits in zip(trace.items(), logits, strict=True):
        best = layer_logits.topk(2)
        assert routing.ids.shape == (21, 2) and trace.passes[name][0].ids.shape == (2, 9, 2)
        assert (routing.ids[:2] == -1).all() and (
            routing.ids[2:18] == best.indices[2:].numpy()
        ).all()
        assert_close(torch.from_numpy(routing.weights[2:18]), best.values[2:].softmax(-1))
    layer, x = MoE(config), torch.randn(2, 3, 24)
    with moekit.record_routing(layer) as trace:
        layer(x)
    assert (trace.passes[""][0].ids == layer.route(x).ids).all()


def test_compare_measures_each_router_and_leaves_the_model_alone(tmp_path):
    model, data = tiny("granitemoe"), torch.randint(3, 64, (2, 6, 7))
    routers = {"<b>one": {"top_k": 1}, "shared": {"type": "batch_aware", "keep": 1}, "same": {}}
    found = moekit.compare(model, routers, data, report=tmp_path / "page.html")
    ids = data.flatten(0, 1)
    output, fewer = (
        model(ids, labels=ids),
        tiny("granitemoe", num_experts_per_tok=1)(ids, labels=ids),
    )
    assert found["original"].perplexity == pytest.approx(output.loss.exp().item(), rel=1e-4)
    one = found["<b>one"]
    assert one.difference.mean == pytest.approx((fewer.loss - output.loss).item(), abs=1e-4)
    p, q = (o.logits[:, :-1].log_softmax(-1) for o in (output, fewer))
    assert one.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    assert (one.experts_per_token, found["shared"].experts_per_token) == (1, 2)
    assert found["shared"].distinct_experts < found["original"].distinct_experts
    assert found["same"].kl == 0 and "within the noise" in str(found)
    decoded = moekit.compare(model, [routers["shared"]], list(data), decode=True)
    assert decoded["batch_aware keep=1"].kl == pytest.approx(found["shared"].kl, rel=1e-3)
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;one" in page and "<b>" not in page and page.count("<rect") >= 4 * 2 * 8
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(FileExistsError):
        moekit.compare(model, [], data, report=tmp_path / "notes")
    with pytest.raises(ValueError, match="data holds 64"):
        moekit.compare(model, [], [[1, 64]])


@pytest.mark.parametrize(
    "family, changes",
    [
        ("granitemoe", {}),
        ("gpt_oss", {}),
        ("ernie4_5_moe", {}),
        ("minimax_m2", {}),
        ("deepseek_v3", {"n_group": 2, "topk_group": 1}),
    ],
)
def test_a_pruned_model_routes_among_the_rest_and_opens_in_transformers(family, changes, tmp_path):
    model = biased(family, **changes)
    before = copy.deepcopy(model.state_dict())
    packed = moekit.prune(moekit.accelerate(copy.deepcopy(model)), keep=6, data=TOKENS)
    kept = moekit.prune(model, keep=6, data=TOKENS).kept_experts
    for block in blocks_of(model):
        assert not changes or sum(expert < 4 for expert in kept[block.name]) == 3
        for key, tensor in block.module.state_dict(
            prefix=block.name.removesuffix("experts")
        ).items():
            old = before[key]
            axis = 0 if len(old) == 8 else -1
            assert old.shape[axis] != 8 or tensor.equal(
                old.index_select(axis, torch.tensor(kept[block.name]))
            )
    expected = model(TOKENS).logits
    assert_close(packed(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)
    assert {len(load) for load in moekit.expert_load(packed).values()} == {6}
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_close(loaded(TOKENS).logits, expected)


def test_pruning_drops_a_busy_expert_whose_output_is_small():
    model, data = tiny("mixtral"), torch.randint(3, 64, (8, 16))
    first = blocks_of(model)[0]
    with moekit.record_routing(model) as trace:
        model(data)
    load = np.bincount(trace[first.name].ids.ravel(), minlength=8)
    first.experts.down_proj.data[load.argmax()] *= 1e-3
    by_load = moekit.prune(copy.deepcopy(model), 7, data, by="load").kept_experts[first.name]
    assert load[by_load].sum() == load.sum() - load.min()
    with pytest.raises(ValueError, match="keep is 1, but must be from 2 to 8"):
        moekit.prune(model, 1, data)
    assert load.argmax() not in moekit.prune(model, 7, data).kept_experts[first.name]
    with pytest.raises(ValueError, match="multiple of the 2 groups"):
        moekit.prune(tiny("deepseek_v3", n_group=2), 5, data)
