"""experts_implementation="moekit", accelerate and expert_load, on tiny random models."""

import copy
import weakref

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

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
FAMILIES = {
    "cohere2_moe": {},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "ernie4_5_moe": {},
    "glm4_moe": {},
    "gpt_oss": {"initializer_range": 1.0},  # Large enough to reach its limits.
    "granitemoe": {},
    "lfm2_moe": {"layer_types": ["full_attention"] * 2},
    "minimax_m2": {},
    "mixtral": {},
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
    "olmoe": {},
    "phimoe": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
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


def experts_of(model):
    return next(filter(is_experts, model.modules()))


def results(model):
    model.zero_grad()
    output = model(TOKENS, labels=TOKENS, use_cache=False)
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
def test_bf16_experts_match_and_skip_ids_past_the_last(family):
    experts = experts_of(tiny(family, initializer_range=0.2)).bfloat16()
    stock = copy.deepcopy(experts).float()
    stock.config._experts_implementation = "batched_mm"
    experts.config._experts_implementation = "moekit"
    ids = torch.tensor([[0, 8], [3, 3], [9, 8], [8, 5], [7, 1]])
    x, gates = torch.randn(5, 32).bfloat16(), torch.rand(5, 2).bfloat16()

    def run(module, x, gates, used):
        x, gates = x.requires_grad_(), gates.requires_grad_()
        y = module(x, ids, gates * used)
        y.sum().backward()
        grads = {name: parameter.grad for name, parameter in module.named_parameters()}
        return grads | {"y": y, "x": x.grad, "gates": gates.grad}

    expected = run(stock, x.float(), gates.float(), ids < 8)
    assert_near(run(experts, x, gates.masked_fill(ids >= 8, torch.nan), 1), expected, 0.02)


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
    assert sum(map(is_experts, model.modules())) == 2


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


def test_packed_experts_load_a_state_dict():
    other = tiny("gpt_oss", initializer_range=0.2)
    model = moekit.accelerate(tiny("gpt_oss"))
    model.load_state_dict(other.state_dict())
    assert_close(model(TOKENS).logits, other(TOKENS).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match=r"Missing.*down_proj"):
        model.load_state_dict({k: v for k, v in other.state_dict().items() if "down" not in k})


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
