"""experts_implementation="moekit", accelerate and expert_load, on tiny random models."""

import copy
import io
import types
import weakref

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import moekit
from moekit.torch._experts import is_experts

# A family takes the keys that it knows.
TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "moe_num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "num_dense_layers": 0,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PLAIN = ("cohere2_moe", "deepseek_v2", "deepseek_v3", "ernie4_5_moe", "glm4_moe", "granitemoe")
PLAIN += ("minimax_m2", "mixtral", "olmoe", "phimoe", "qwen2_moe", "qwen3_moe")
FAMILIES = {family: {} for family in PLAIN} | {
    "gpt_oss": {"initializer_range": 1.0},  # Large enough to reach its limits.
    "lfm2_moe": {"layer_types": ["full_attention"] * 2},
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
}
TOKENS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0))


def tiny(family, implementation="eager", **changes):
    known = AutoConfig.for_model(family)
    options = {key: value for key, value in TINY.items() if hasattr(known, key)}
    config = AutoConfig.for_model(family, **options | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias") or not parameter.any():
            parameter.data.normal_()
    return model.eval()


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def experts_of(model):
    return next(filter(is_experts, model.modules()))


def results(model):
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return grads | {"logits": output.logits}


def assert_near(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert (found[name] - values).norm() <= tolerance * values.norm() + 1e-6, name


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match(family):
    expected = results(tiny(family))
    model = tiny(family, "moekit")
    assert_near(results(model), expected)
    assert {load.sum() for load in moekit.expert_load(model).values()} == {2 * TOKENS.numel()}
    found = results(moekit.accelerate(model))
    assert_near(found, {name: v for name, v in expected.items() if ".experts." not in name})


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_bf16_experts_match_and_skip_ids_of_no_expert(family):
    experts = experts_of(tiny(family, initializer_range=0.2)).bfloat16()
    stock = copy.deepcopy(experts).float()
    stock.config._experts_implementation = "batched_mm"
    experts.config._experts_implementation = "moekit"
    ids = torch.tensor([[0, 8], [3, 3], [2**32, -1], [-7, 5], [7, 1]])
    known = (ids >= 0) & (ids < 8)
    x, gates = torch.randn(5, 32).bfloat16(), torch.rand(5, 2).bfloat16()

    def run(module, x, ids, gates, used):
        x, gates = x.requires_grad_(), gates.requires_grad_()
        y = module(x, ids, gates * used)
        y.sum().backward()
        grads = {name: parameter.grad for name, parameter in module.named_parameters()}
        return grads | {"y": y, "x": x.grad, "gates": gates.grad}

    expected = run(stock, x.float(), ids.clamp(0, 7), gates.float(), known)
    assert_near(run(experts, x, ids, gates.masked_fill(~known, torch.nan), 1), expected, 0.02)


def test_fine_tuning_with_checkpointing_follows_stock():
    models = [tiny("qwen3_moe", name).train() for name in ("grouped_mm", "moekit")]
    for model in models:
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        for _ in range(3):
            results(model)
            optimizer.step()
    assert_near(models[1].state_dict(), models[0].state_dict())
    assert {load.sum() for load in moekit.expert_load(model).values()} == {6 * TOKENS.numel()}


def test_operations_do_not_grow_with_the_experts():
    def operations(count):
        model = tiny("mixtral", "moekit", num_local_experts=count)
        results(model)
        with torch.profiler.profile() as profile:
            results(model)
        return len(profile.events())

    assert operations(256) == operations(8)


@pytest.mark.parametrize(
    "gate",
    [
        lambda self, g, u: self.act_fn(g.clamp(max=self.limit)) * u.clamp(-self.limit, self.limit),
        lambda self, g, u: self.act_fn(g).clamp(max=self.limit) * u.clamp(-self.limit, self.limit),
        lambda self, g, u: torch.nn.functional.gelu(g, approximate="tanh") * u,
    ],
)
def test_known_gates_are_recognised(gate):
    model = tiny("mixtral", "grouped_mm")
    experts = experts_of(model)
    experts.limit = 0.5
    experts._apply_gate = lambda z: gate(experts, *z.chunk(2, -1))
    expected = results(model)
    model.set_experts_implementation("moekit")
    assert_near(results(model), expected)
    experts.limit = 0.25
    found = results(model)
    model.set_experts_implementation("grouped_mm")
    assert_near(found, results(model))


def test_a_norm_after_each_expert_is_applied_and_other_flags_are_refused():
    experts = experts_of(tiny("mixtral", "moekit"))
    x, (gates, ids) = torch.randn(5, 32), torch.rand(5, 8).topk(2)
    rows = torch.stack([experts(x, ids[:, k, None], torch.ones(5, 1)) for k in range(2)], 1)
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda rows, ids: rows.tanh() * ids[:, None]
    assert_close(experts(x, ids, gates), (rows.tanh() * (ids * gates)[..., None]).sum(1))
    experts.has_novelty = True
    with pytest.raises(ValueError, match="also has has_novelty"):
        moekit.accelerate(experts)


def test_experts_may_be_pruned_after_a_call():
    experts = experts_of(tiny("mixtral", "moekit"))
    x, (gates, ids) = torch.randn(5, 32), torch.rand(5, 3).topk(2)
    expected = experts(x, ids + 5, gates)
    for name, parameter in list(experts.named_parameters()):
        setattr(experts, name, torch.nn.Parameter(parameter[5:]))
    assert_close(experts(x, ids, gates), expected)


def adapted(model, *parameters):
    from peft import LoraConfig, get_peft_model  # The GPU tests import this file without it.

    torch.manual_seed(1)
    parameters = [f"mlp.experts.{name}" for name in parameters]
    options = {"target_modules": ["q_proj"], "target_parameters": parameters or None}
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options))


def test_packed_experts_refuse_writes():
    experts = experts_of(moekit.accelerate(tiny("qwen3_moe")))
    for write in (lambda w: w.mul_(2), lambda w: w.data[0].zero_()):
        with pytest.raises(RuntimeError, match="packed and frozen"):
            write(experts.down_proj)
    assert torch.equal(experts.down_proj, experts_of(tiny("qwen3_moe")).down_proj)


def test_accelerate_keeps_hooks_adapters_offloading_and_counts(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    places = dict.fromkeys(["embed_tokens", "layers.0", "norm", "rotary_emb"], "cpu")
    places = {f"model.{k}": v for k, v in (places | {"layers.1": "disk"}).items()}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / "offloaded"
    )
    for module in model, adapted(tiny("qwen3_moe")):
        experts_of(module).register_forward_hook(lambda _, inputs, y: y.flip(0))
        expected, count = module(TOKENS).logits, module.num_parameters()
        moekit.accelerate(types.SimpleNamespace(model=module))  # As a pipeline holds it.
        assert_close(module(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
        assert module.num_parameters() == count
        assert [load.sum() for load in moekit.expert_load(module).values()] == [36, 36]
    assert model.model.layers[1].mlp.experts.down_proj.is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights", ["f32", "f16", "int8", "int4", "fp8", "mxfp4", "int4_grouped"])
def test_a_state_dict_brings_the_same_bits(weights, dtype):
    model = moekit.accelerate(tiny("gpt_oss").to(dtype), weights)
    expected, file = model(TOKENS).logits, io.BytesIO()
    torch.save(model.state_dict(), file)
    model.load_state_dict({name: values.clone() for name, values in model.state_dict().items()})
    fresh = moekit.accelerate(tiny("gpt_oss", initializer_range=0.2).to(dtype), weights)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert torch.equal(model(TOKENS).logits, expected)
    assert torch.equal(fresh(TOKENS).logits, expected)
    state, key = model.state_dict(), "model.layers.0.mlp.experts.down_proj"
    state[key][0] = 0
    fresh.load_state_dict(state)
    assert torch.equal(fresh.state_dict()[key], state.pop(key))
    with pytest.raises(RuntimeError, match=r"Missing.*down_proj"):
        fresh.load_state_dict(state)


@pytest.mark.parametrize(
    "gate",
    [
        lambda g, u: torch.nn.functional.gelu(g) * u,
        lambda g, u: torch.nn.functional.silu(u) * g,
        lambda g, u: torch.nn.functional.silu(g.clamp(max=500)) * u,
    ],
)
def test_other_gates_are_refused_and_nothing_changes(gate):
    model = tiny("mixtral", "moekit")
    experts_of(model)._apply_gate = lambda z: gate(*z.chunk(2, -1))
    for use in (moekit.accelerate, results):
        with pytest.raises(ValueError, match=r"MixtralExperts.*_apply_gate"):
            use(model)
    assert all(type(p) is torch.nn.Parameter for p in model.parameters())


def test_accelerate_frees_the_originals_and_generates_alike():
    model = tiny("qwen3_moe")
    expected = model.generate(TOKENS, max_new_tokens=8, do_sample=False)
    original = weakref.ref(experts_of(model).down_proj)
    assert moekit.accelerate(model) is model
    assert original() is None
    assert torch.equal(model.generate(TOKENS, max_new_tokens=8, do_sample=False), expected)
    assert all(load.any() for load in moekit.expert_load(model, reset=True).values())
    assert not any(load.any() for load in moekit.expert_load(model).values())


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize(("weights", "tolerance"), [(None, 0), ("int8", 0.02), ("int4", 0.2)])
def test_saving_writes_complete_weights(family, weights, tolerance, tmp_path):
    model = tiny(family).bfloat16()
    expected = copy.deepcopy(model.state_dict())
    moekit.accelerate(model, weights).save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert_close(saved, model.state_dict(), atol=0, rtol=0)
    assert_near(saved, expected, tolerance)
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, model(TOKENS).logits)


def test_a_state_dict_keeps_odd_rows_and_subnormal_weights():
    model = tiny("mixtral", intermediate_size=13).bfloat16()
    model.model.layers[0].mlp.experts.down_proj.data[0] = 1e-39
    expected = copy.deepcopy(model.state_dict())
    assert_close(moekit.accelerate(model).state_dict(), expected, atol=0, rtol=0)


def test_loading_a_folder(tmp_path):
    tiny("qwen2_moe").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moekit")
    assert_near(results(model), results(tiny("qwen2_moe")))
    x = torch.randn(1, 5, 32)
    layer = moekit.MoELayer.from_pretrained(tmp_path, layer=1)
    assert_close(torch.from_numpy(layer(x)), model.model.layers[1].mlp(x))
    small = moekit.MoELayer.from_pretrained(tmp_path, weights="bf16")
    assert small.nbytes < 0.6 * layer.nbytes
    with pytest.raises(ValueError, match=r"0-1|0, 1"):
        moekit.MoELayer.from_pretrained(tmp_path, layer=7)


@pytest.mark.parametrize("packed", [False, True])
def test_compiles_without_a_graph_break(packed):
    model = tiny("mixtral", "moekit")
    if packed:
        moekit.accelerate(model)
    expected = results(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_near(results(model), expected)


def test_unsuitable_requests_are_refused():
    with pytest.raises(ValueError, match="no experts"):
        moekit.accelerate(tiny("llama"))
    model = tiny("mixtral")
    with pytest.raises(ValueError, match="runs no experts"):
        moekit.expert_load(model)
    with pytest.raises(ValueError, match="int3"):
        moekit.accelerate(model, "int3")
    with pytest.raises(ValueError, match="already packed as f32"):
        moekit.accelerate(moekit.accelerate(model), "int8")
