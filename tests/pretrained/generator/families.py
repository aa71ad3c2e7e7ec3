"""How to build a tiny model of each family in transformers, and where its MoE layer is."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

Options = dict[str, Any]
Routing = tuple[Tensor, Tensor]
Layout = Literal["converted", "fused", "fused_transposed"]

VOCAB = 48
SELECTION_BIAS = re.compile(r"e_score_correction_bias$|expert_bias$")


@dataclass(frozen=True)
class Variant:
    """Sizes and storage shared by all the families of one set."""

    hidden: int
    inter: int
    shared_inter: int
    shared_count: int
    experts: int
    top_k: int
    groups: int
    top_groups: int
    scale: float
    clamp: float
    tokens: int
    layer: int
    dtype: torch.dtype
    alternate: bool
    """Take the less common side of each family's switches, and shard half of the checkpoints."""

    @property
    def layers(self) -> int:
        return self.layer + 1

    def pick(self, usual: Any, other: Any) -> Any:
        return other if self.alternate else usual


VARIANTS = {
    "usual": Variant(
        hidden=24, inter=7, shared_inter=10, shared_count=1, experts=8, top_k=3, groups=4,
        top_groups=2, scale=2.5, clamp=2.0, tokens=9, layer=1, dtype=torch.float32, alternate=False,
    ),
    "alternate": Variant(
        hidden=20, inter=9, shared_inter=5, shared_count=2, experts=12, top_k=4, groups=3,
        top_groups=2, scale=1.3, clamp=1.5, tokens=7, layer=1, dtype=torch.bfloat16, alternate=True,
    ),
    # Whole quantisation groups, and more rows than the loader reads at once.
    "quantized": Variant(
        hidden=96, inter=64, shared_inter=32, shared_count=1, experts=4, top_k=2, groups=1,
        top_groups=1, scale=2.5, clamp=2.0, tokens=5, layer=1, dtype=torch.bfloat16,
        alternate=False,
    ),
}  # fmt: skip


def run_module(layer: nn.Module, family: Family, x: Tensor, ids: Tensor) -> Tensor:
    out = layer.get_submodule(family.block)(x[None])
    return (out[0] if isinstance(out, tuple) else out).reshape(x.shape)


def run_with_token_ids(layer: nn.Module, family: Family, x: Tensor, ids: Tensor) -> Tensor:
    return layer.mlp(x[None], input_ids=ids[None])[0]


def run_with_sibling_shared(layer: nn.Module, family: Family, x: Tensor, ids: Tensor) -> Tensor:
    """Granite keeps its shared expert beside the MoE module; the decoder layer adds the two."""
    return run_module(layer, family, x, ids) + layer.shared_mlp(x)


def run_router_and_experts(layer: nn.Module, family: Family, x: Tensor, ids: Tensor) -> Tensor:
    """Gemma has no MoE module; the case is its router and experts, without their norms."""
    _, weights, chosen = layer.router(x)
    return layer.experts(x, chosen, weights)


def routing_from_expert_args(args: tuple[Any, ...], out: Any, module: nn.Module) -> Routing:
    return args[1], args[2]


def routing_from_router_output(args: tuple[Any, ...], out: Any, module: nn.Module) -> Routing:
    return out[2], out[1]


def routing_from_one_hot(args: tuple[Any, ...], out: Any, module: nn.Module) -> Routing:
    """A token that was dropped has expert -1, at weight 0."""
    kept = args[1].sum(-1)
    return torch.where(kept > 0, args[1].argmax(-1), -1), args[2] * kept


def routing_from_dense_scores(args: tuple[Any, ...], out: Any, module: nn.Module) -> Routing:
    weights, chosen = out[0].topk(module.top_k)
    return chosen, weights


def routing_from_sorted_gates(args: tuple[Any, ...], out: Any, module: nn.Module) -> Routing:
    order, _, gates, counts, _ = out
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    undo = order.argsort()
    return owners[undo].view(-1, module.top_k), gates[undo].view(-1, module.top_k)


@dataclass(frozen=True)
class Family:
    """How to build one family and where its MoE layer is."""

    model: str
    """Name of the transformers model class."""
    options: Callable[[Variant], Options] = lambda v: {}
    """Text-config values that `small_config` cannot infer from field names."""
    outer: Callable[[Variant], Options] = lambda v: {}
    """Top-level values of a multimodal config."""
    layer_path: str = r"layers\.{layer}"
    block: str = "mlp"
    router: str = "gate.weight"
    stored: str = "mlp"
    """On-disk names, relative to the layer, that make up the MoE layer."""
    run: Callable[[nn.Module, Family, Tensor, Tensor], Tensor] = run_module
    tap: str = "experts"
    routing: Callable[[tuple[Any, ...], Any, nn.Module], Routing] = routing_from_expert_args
    late_scale: Callable[[Variant], float] = lambda v: 1.0
    """Routed scaling that the block applies after the experts instead of inside the router."""
    gain: float = 1.5
    """Standard deviation of the experts' pre-activations."""
    bias: tuple[float, float] = (-0.7, 0.15)
    """Mean and spread of the selection bias. The negative mean tells a 0 group mask from -inf."""
    hub_keys: Mapping[str, str] = field(default_factory=dict)
    """Config keys that save_pretrained spells differently from the published checkpoints."""
    layout: Callable[[Variant], Layout] = lambda v: "converted"
    """`converted` lets save_pretrained map names back; the others store the fused tensors."""


SOFTMAX_BIAS = (0.0, 0.04)
QWEN_KEYS = {"num_local_experts": "num_experts"}


def renormalise(usual: bool) -> Callable[[Variant], Options]:
    return lambda v: {"norm_topk_prob": v.pick(usual, not usual)}


def sparse_after_first(v: Variant) -> Options:
    return {"mlp_layer_types": ["dense"] + ["sparse"] * v.layer}


def other_activation(v: Variant) -> Options:
    """Some families apply it to their shared experts alone."""
    return {"hidden_act": v.pick("silu", "gelu_pytorch_tanh")}


def limits_by_layer(routed: str, shared: str) -> Callable[[Variant], Options]:
    return lambda v: (
        sparse_after_first(v)
        | {routed: [0.0] * v.layer + [v.clamp], shared: [0.0] * v.layer + [v.clamp + 0.5]}
    )


def kolibri(model: str, **options: Any) -> Family:
    return Family(
        model, lambda v: renormalise(False)(v) | options, stored="mlp|moe", bias=(0.0, 1.0)
    )


def dots3_towers(v: Variant) -> Options:
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "adapter_out_dim": v.hidden}
    return {"vision_config": sizes | {"pyramid_num_routed": [0]}, "audio_config": sizes}


def deepseek_v2_options(v: Variant) -> Options:
    return {"topk_method": v.pick("group_limited_greedy", "greedy"), "n_shared_experts": 2}


def mixtral_like(model: str, **changes: Any) -> Family:
    return Family(model, stored="block_sparse_moe", **changes)


def granite(model: str, shared: bool = True, **changes: Any) -> Family:
    run = run_with_sibling_shared if shared else run_module
    stored = "block_sparse_moe|shared_mlp"
    return Family(
        model, block="block_sparse_moe", router="router.weight", stored=stored, run=run, **changes
    )


def gemma(model: str, **changes: Any) -> Family:
    return Family(model, block="", router="router.proj.weight", stored="router|experts",
                  run=run_router_and_experts, **changes)  # fmt: skip


def deepseek_v4(last: str) -> Family:
    def options(v: Variant) -> Options:
        return {"mlp_layer_types": ["hash_moe"] * v.layer + [last], "n_shared_experts": 1}

    return Family("DeepseekV4ForCausalLM", options, stored="ffn", run=run_with_token_ids)


FAMILIES: dict[str, Family] = {
    "afmoe": Family("AfmoeForCausalLM", router="router.gate.weight"),
    "aria": Family("AriaForConditionalGeneration", other_activation, router="router.weight"),
    # A positive bias keeps its 0 group mask out of the top-k, where the masked experts would tie.
    "axk2": Family("AXK2ForCausalLM", bias=(0.4, 0.15)),
    "bailing_hybrid": Family(
        "BailingHybridForCausalLM",
        limits_by_layer("expert_swiglu_limit_list", "share_expert_swiglu_limit_list"),
    ),
    "beam": Family("BeamForCausalLM", sparse_after_first, late_scale=lambda v: v.scale),
    "cohere2_moe": Family(
        "Cohere2MoeForCausalLM",
        lambda v: {
            "expert_selection_fn": v.pick("sigmoid", "softmax"),
            "shared_expert_combination_strategy": v.pick("average", "sum"),
        },
    ),
    "dbrx": Family(
        "DbrxForCausalLM",
        outer=lambda v: {
            "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
            "ffn_config": {
                "ffn_hidden_size": v.inter,
                "moe_num_experts": v.experts,
                "moe_top_k": v.top_k,
                "moe_normalize_expert_weights": v.pick(1.0, 2.0),
            },
        },
        layer_path=r"blocks\.{layer}",
        block="ffn",
        router="router.layer.weight",
        stored="ffn",
    ),
    "deepseek_ocr2": Family(
        "DeepseekOcr2ForConditionalGeneration",
        lambda v: deepseek_v2_options(v) | sparse_after_first(v),
    ),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", deepseek_v2_options),
    "deepseek_v3": Family("DeepseekV3ForCausalLM"),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", renormalise(True)),
    "deepseek_v4": deepseek_v4("moe"),
    "deepseek_v4_hash": deepseek_v4("hash_moe"),
    "diffusion_gemma": gemma(
        "DiffusionGemmaForBlockDiffusion", layer_path=r"decoder\.layers\.{layer}"
    ),
    "dots1": Family("Dots1ForCausalLM", renormalise(True)),
    "dots3_note": Family(
        "Dots3NoteForConditionalGeneration",
        lambda v: {"shared_experts_intermediate_size": v.shared_inter, "n_shared_experts": 2},
        outer=dots3_towers,
    ),
    "ernie4_5_moe": Family("Ernie4_5_MoeForCausalLM", bias=SOFTMAX_BIAS),
    "exaone_moe": Family("ExaoneMoeForCausalLM"),
    "flex_olmo": Family("FlexOlmoForCausalLM", renormalise(False)),
    "flint": Family("FlintForCausalLM", lambda v: renormalise(True)(v) | {"mlp_only_layers": [0]}),
    "gemma4": gemma(
        "Gemma4ForConditionalGeneration",
        options=lambda v: {"enable_moe_block": True},
        outer=lambda v: {"vision_config": None, "audio_config": None},
    ),
    "glm4_moe": Family("Glm4MoeForCausalLM", lambda v: v.pick({"n_group": 1, "topk_group": 1}, {})),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM"),
    "glm4v_moe": Family("Glm4vMoeForConditionalGeneration"),
    "glm5_next": Family(
        "Glm5NextForConditionalGeneration", lambda v: sparse_after_first(v) | other_activation(v)
    ),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM"),
    "gpt_oss": Family("GptOssForCausalLM", router="router.weight", gain=4.0),
    "granitemoe": granite("GraniteMoeForCausalLM", shared=False),
    "granitemoe_swa": granite("GraniteMoeSWAForCausalLM"),
    "granitemoehybrid": granite(
        "GraniteMoeHybridForCausalLM",
        options=lambda v: {"layer_types": ["attention"] * v.layers, "mamba_n_heads": 2},
    ),
    "granitemoeshared": granite("GraniteMoeSharedForCausalLM"),
    "hunyuan_v1_moe": Family(
        "HunYuanMoEV1ForCausalLM",
        lambda v: {"head_dim": 16, "moe_topk": v.pick(v.top_k, [1] * v.layer + [v.top_k])},
        router="gate.wg.weight",
    ),
    "hy_v3": Family("HYV3ForCausalLM"),
    # Converting would give the shared expert's gate_proj a name meant for the attention gate.
    "hy_v4": Family("HYV4ForCausalLM", other_activation, layout=lambda v: "fused"),
    "hy_v4_vl": Family("HYV4VLForConditionalGeneration", layout=lambda v: "fused"),
    "jamba": Family(
        "JambaForCausalLM",
        lambda v: {"use_mamba_kernels": False},
        block="feed_forward",
        router="router.weight",
        stored="feed_forward",
    ),
    "jetmoe": Family(
        "JetMoeForCausalLM",
        router="router.layer.weight",
        tap="router",
        routing=routing_from_sorted_gates,
    ),
    "kimi_linear": mixtral_like("KimiLinearForCausalLM"),
    "kolibri1": kolibri("Kolibri1ForCausalLM"),
    "kolibri1_1": kolibri("Kolibri1_1ForCausalLM", mlp_only_layers=[0]),
    "laguna": Family(
        "LagunaForCausalLM",
        lambda v: {"moe_router_logit_softcapping": v.pick(3.0, 0.0)},
        late_scale=lambda v: v.scale,
    ),
    "lara_mini": Family("LaraMiniForCausalLM", renormalise(True)),
    "lfm2_moe": Family(
        "Lfm2MoeForCausalLM",
        lambda v: {
            "layer_types": ["full_attention"] * v.layers,
            "use_expert_bias": v.pick(True, False),
        },
        block="feed_forward",
        stored="feed_forward",
    ),
    "llama4": Family(
        "Llama4ForConditionalGeneration",
        lambda v: {"num_experts_per_tok": v.pick(1, 2)},
        block="feed_forward",
        router="router.weight",
        stored="feed_forward",
        tap="router",
        routing=routing_from_dense_scores,
    ),
    "longcat_flash": Family(
        "LongcatFlashForCausalLM",
        lambda v: {"zero_expert_num": v.top_k + 2, "num_hidden_layers": 2 * v.layers},
        router="router.classifier.weight",
        tap="router",
        routing=routing_from_router_output,
        bias=SOFTMAX_BIAS,
    ),
    "mellum": Family("MellumForCausalLM", renormalise(True), hub_keys=QWEN_KEYS),
    "mimo_v2_flash": Family("MiMoV2FlashForCausalLM"),
    "minicpm5_moe": Family("MiniCPM5MoeForCausalLM", sparse_after_first),
    "minimax": mixtral_like("MiniMaxForCausalLM"),
    "minimax_m2": mixtral_like("MiniMaxM2ForCausalLM"),
    "minimax_m3_vl": mixtral_like(
        "MiniMaxM3SparseForConditionalGeneration", late_scale=lambda v: v.scale
    ),
    "mistral4": Family("Mistral4ForCausalLM", renormalise(True)),
    "mistral_large4": Family(
        "MistralLarge4ForConditionalGeneration",
        sparse_after_first,
        stored="gate|experts|shared_experts",
    ),
    "mixtral": mixtral_like(
        "MixtralForCausalLM", options=lambda v: v.pick({"num_experts_per_tok": 2}, {})
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        lambda v: {
            "layers_block_type": ["attention", "moe"] * (v.layers // 2),
            "moe_latent_size": v.pick(None, 14),
        },
        block="mixer",
        stored="mixer",
    ),
    "olmoe": Family("OlmoeForCausalLM", renormalise(False)),
    "openai_privacy_filter": Family(
        "OpenAIPrivacyFilterForTokenClassification",
        router="router.weight",
        gain=4.0,
        late_scale=lambda v: v.top_k,
    ),
    # At the published 0.01 almost every weight is exactly 1 and the router gets no gradient.
    "phimoe": mixtral_like(
        "PhimoeForCausalLM",
        router="router.weight",
        options=lambda v: {"num_experts_per_tok": 2, "router_jitter_noise": v.pick(0.2, 0.1)},
    ),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", renormalise(False)),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration", layout=lambda v: v.pick("fused", "converted")
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", renormalise(True), hub_keys=QWEN_KEYS),
    "qwen3_next": Family("Qwen3NextForCausalLM", renormalise(True)),
    "qwen3_omni_moe": Family(
        "Qwen3OmniMoeForConditionalGeneration",
        renormalise(True),
        outer=lambda v: {"enable_audio_output": False},
    ),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        hub_keys=QWEN_KEYS,
        layout=lambda v: v.pick("fused_transposed", "fused"),
    ),
    "qwen4_exp": Family(
        "Qwen4ExpForConditionalGeneration",
        lambda v: renormalise(True)(v) | {"layer_types": ["linear_attention"] * v.layers},
        layout=lambda v: v.pick("fused", "converted"),
    ),
    "qwen4_moe": Family(
        "Qwen4MoeForConditionalGeneration",
        lambda v: renormalise(True)(v) | {"layer_types": ["linear_attention"] * v.layers},
    ),
    "solar_open": Family("SolarOpenForCausalLM"),
    "step3p7": Family(
        "Step3p7ForConditionalGeneration",
        limits_by_layer("swiglu_limits", "swiglu_limits_shared"),
        stored="moe|share_expert",
        late_scale=lambda v: v.scale,
        hub_keys={"n_routed_experts": "moe_num_experts", "num_experts_per_tok": "moe_top_k"},
    ),
    "switch_transformers": Family(
        "SwitchTransformersForConditionalGeneration",
        lambda v: {
            "num_decoder_layers": v.layers,
            "num_sparse_encoder_layers": v.layers // 2,
            "num_sparse_decoder_layers": v.layers // 2,
            "router_bias": v.pick(False, True),
            "expert_capacity": v.pick(64, 1),
        },
        layer_path=r"encoder\.block\.{layer}\.layer\.1",
        router="router.classifier.weight",
        routing=routing_from_one_hot,
    ),
    "unlimited_ocr": Family(
        "UnlimitedOcrForConditionalGeneration",
        lambda v: deepseek_v2_options(v) | sparse_after_first(v),
    ),
}
