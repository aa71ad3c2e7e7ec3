"""PEFT's adapters on moekit's experts, beside the same adapters on stock transformers."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from test_loading import logits
from test_transformers import FAMILIES, TOKENS, assert_near, experts_of, results, tiny
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import moekit

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapt(model, r=3, **options):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj"]} | (options or EXPERTS)
    return get_peft_model(model, LoraConfig(r=r, lora_alpha=2, init_lora_weights=False, **options))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"deepseek_v2", "deepseek_v3"}))
def test_logits_and_gradients_match_in_any_order(family):
    first = "up_proj" if family == "nemotron_h" else "gate_up_proj"
    options = {"target_parameters": [f"experts.{first}", "experts.down_proj"]}
    changes = {"initializer_range": 0.1}
    expected = results(adapt(tiny(family, **changes), **options))
    assert sum("experts" in name for name in expected) >= 4
    for model in (
        adapt(tiny(family, "moekit", **changes), **options),
        adapt(moekit.accelerate(tiny(family, **changes)), **options),
        moekit.accelerate(adapt(tiny(family, **changes), **options)),
    ):
        assert_near(results(model), expected, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["gate_proj", "up_proj"]},
        {"target_parameters": ["experts.down_proj"], "use_rslora": True, "r": 70},
    ],
)
def test_targets_work_after_load_model_and_adapters_travel_both_ways(options, tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path / "base")
    stock = adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), **options)
    ours = adapt(moekit.load_model(tmp_path / "base", dense="f32", memory="1MiB"), **options)
    assert_near(results(ours), results(stock), 1e-5)
    ours.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "theirs")
    opened = moekit.load_model(tmp_path / "base")
    opened.load_adapter(tmp_path / "theirs")
    for model in (
        PeftModel.from_pretrained(tiny("qwen3_moe"), tmp_path / "ours"),
        PeftModel.from_pretrained(moekit.load_model(tmp_path / "base"), tmp_path / "theirs"),
        opened,
    ):
        assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)


def test_no_matrix_of_full_size_is_made(monkeypatch):
    model = adapt(
        prepare_model_for_kbit_training(moekit.accelerate(tiny("mixtral").bfloat16(), "int4"))
    )
    monkeypatch.setattr(type(experts_of(model).down_proj), "unpacked", None)
    with torch.profiler.profile() as profile:
        assert all(grad.any() for grad in results(model).values())
    assert not any("baddbmm" in event.name for event in profile.events())


def test_several_adapters_may_be_chosen_combined_and_disabled():
    def outputs(model):
        model = adapt(model)
        model.add_adapter(
            "other", LoraConfig(r=5, init_lora_weights=False, target_modules=["q_proj"], **EXPERTS)
        )
        found = {"first": logits(model)}
        model.set_adapter("other")
        found["other"] = logits(model)
        model.base_model.set_adapter(["default", "other"])
        found |= results(model)
        with torch.no_grad():
            found["one token"] = model(TOKENS[:1, :1]).logits
        with model.disable_adapter():
            return found | {"none": logits(model)}

    assert_near(outputs(moekit.accelerate(tiny("qwen3_moe"))), outputs(tiny("qwen3_moe")))


def test_a_reference_pass_may_come_between_forward_and_backward():
    def gradients(model):
        policy = model(TOKENS).logits
        with torch.no_grad(), model.disable_adapter():
            reference = model(TOKENS).logits
        (policy - reference).square().mean().backward()
        return {name: p.grad for name, p in model.named_parameters() if "lora_" in name}

    expected = gradients(adapt(tiny("qwen3_moe")))
    assert_near(gradients(adapt(tiny("qwen3_moe", "moekit"))), expected)
    assert_near(gradients(adapt(moekit.accelerate(tiny("qwen3_moe")))), expected)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_into_floats_is_exact(safe_merge):
    model = adapt(moekit.accelerate(tiny("gpt_oss", initializer_range=0.2), dense="f32"))
    expected = logits(model)
    assert_close(
        logits(model.merge_and_unload(safe_merge=safe_merge)), expected, atol=1e-4, rtol=1e-4
    )


def test_merging_into_codes_says_that_it_rounds_and_can_be_undone(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path / "base")
    model = adapt(moekit.load_model(tmp_path / "base", "int8", "int8"))
    apart = logits(model)
    with pytest.warns(UserWarning, match="rounds each weight plus its adapter to int8"):
        model.merge_adapter()
    merged = logits(model)
    assert 0 < (merged - apart).abs().median() < 0.05
    model.unmerge_adapter()
    assert torch.equal(logits(model), apart)
    assert torch.equal(logits(copy.deepcopy(model)), apart)
    with pytest.raises(ValueError, match="has adapters"):
        model.get_base_model().save_pretrained(tmp_path / "merged")
    with pytest.warns(UserWarning, match="rounds"):
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(moekit.load_model(tmp_path / "merged")), merged)


def test_what_moekit_lacks_is_refused_by_name():
    model = moekit.accelerate(tiny("gpt_oss"), dense="int8")
    with pytest.raises(ValueError, match="init_lora_weights='pissa'"):
        get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"))
    with pytest.raises(ValueError, match="use_dora"):
        adapt(copy.deepcopy(model), use_dora=True, **EXPERTS)
    with pytest.raises(ValueError, match="down_proj_bias"):
        logits(adapt(model, target_parameters=["experts.down_proj_bias"]))
