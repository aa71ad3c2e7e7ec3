#include "moe/pretrained/families.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "moe/config/json.h"

namespace moe::pretrained {
namespace {

constexpr std::string_view kSpellings[] = {
    "hidden_size d_model",
    "num_hidden_layers n_layers",
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    ("num_experts_per_tok num_experts_per_token experts_per_token moe_topk "
     "moe_top_k moe_k top_k_experts"),
    "n_shared_experts num_shared_experts moe_num_shared_experts",
    ("shared_intermediate_size shared_expert_intermediate_size "
     "moe_shared_expert_intermediate_size share_expert_dim share_expert_dims"),
    "n_group num_expert_group",
    "norm_topk_prob moe_renormalize",
    "swiglu_limits expert_swiglu_limit_list",
    "swiglu_limits_shared share_expert_swiglu_limit_list",
    "scoring_func score_func score_function moe_router_activation_func",
};

// Rows whose names start with an underscore are only there to be amended.
constexpr std::string_view kRows = R"json({
"_base": {
  "router": {"top_k": "$num_experts_per_tok", "score": "softmax"},
  "experts": {"type": "swiglu", "activation": "$hidden_act"},
  "defaults": {"hidden_act": "silu"},
  "assumes": {"norm_topk_prob": true, "routed_scaling_factor": 1, "has_post_expert_norm": false},
  "width": "moe_intermediate_size",
  "names": {"block": "mlp.", "router": "gate.weight", "experts": "proj",
            "shared": "shared_experts.", "shared_layout": "proj"}},

// Softmax, then the best K.

"mixtral": {"like": "_base", "width": "intermediate_size",
  "defaults": {"num_experts_per_tok": 2},
  "names": {"block": "block_sparse_moe.", "experts": "w123"}},
"minimax": {"like": "mixtral", "names": {"shared": "../shared_mlp."}},
"minimax_text_01": {"like": "minimax"},
"phimoe": {"like": "mixtral",
  "router": {"type": "sparse_mixer", "score": null, "jitter": "$router_jitter_noise"},
  "defaults": {"router_jitter_noise": 0.01},
  "choices": {"num_experts_per_tok": {"2": {}}}},
"jamba": {"like": "mixtral", "router": {"normalize": false}, "assumes": {"norm_topk_prob": false},
  "names": {"block": "feed_forward.", "router": "router.weight", "experts": "proj"}},
"qwen3_moe": {"like": "_base", "router": {"normalize": "$norm_topk_prob"},
  "defaults": {"num_experts_per_tok": 8, "norm_topk_prob": false}},
"mellum": {"like": "qwen3_moe", "defaults": {"norm_topk_prob": true}},
"qwen3_omni_moe": {"like": "mellum"},
"lara_mini": {"like": "mellum", "shared_size": "width", "defaults": {"num_experts_per_tok": 4},
  "names": {"shared": "shared_expert."}},
"olmoe": {"like": "qwen3_moe", "width": "intermediate_size"},
"flex_olmo": {"like": "olmoe", "defaults": {"num_experts_per_tok": 5}},
"qwen3_vl_moe": {"like": "_base", "defaults": {"num_experts_per_tok": 4},
  "names": {"experts": "fused_either_way"}},
"qwen2_moe": {"like": "qwen3_moe", "shared_size": "width", "shared": {"gated": true},
  "defaults": {"num_experts_per_tok": 4},
  "names": {"shared": "shared_expert.", "shared_gate": "shared_expert_gate.weight"}},
"qwen3_next": {"like": "qwen2_moe",
  "defaults": {"num_experts_per_tok": 10, "norm_topk_prob": true}},
"qwen4_exp": {"like": "qwen3_next", "names": {"experts": "fused"}},
"qwen4_moe": {"like": "qwen4_exp"},
"qwen3_5_moe": {"like": "qwen4_exp", "router": {"normalize": true},
  "defaults": {"num_experts_per_tok": 8, "norm_topk_prob": null}},
"granitemoe": {"like": "mixtral",
  "names": {"router": "router.layer.weight", "experts": "granite"}},
"granitemoeshared": {"like": "granitemoe", "shared_size": "width",
  "names": {"shared": "../shared_mlp.", "shared_layout": "granite"}},
"granitemoehybrid": {"like": "granitemoeshared"},
"granitemoe_swa": {"like": "granitemoeshared",
  "names": {"router": "router.weight", "experts": "fused"}},
"jetmoe": {"like": "granitemoe",
  "experts": {"activation": "$activation_function"}, "routed": {"output_bias": true},
  "defaults": {"activation_function": "silu"},
  "names": {"block": "mlp.", "output_bias": "bias"}},
"aria": {"like": "_base", "width": "intermediate_size",
  "routed": {"activation": "silu"}, "shared_size": "count", "shared": {"bias": "$mlp_bias"},
  "defaults": {"num_experts_per_tok": 2, "mlp_bias": false},
  "names": {"router": "router.weight", "experts": "aria"}},
"hunyuan_v1_moe": {"like": "_base", "width": "intermediate_size", "shared_size": "one",
  "defaults": {"num_experts_per_tok": 1},
  "names": {"router": "gate.wg.weight", "shared": "shared_mlp."}},
"dbrx": {"like": "_base", "width": "ffn_hidden_size",
  "router": {"normalize": "?moe_normalize_expert_weights",
             "norm_order": "$moe_normalize_expert_weights"},
  "experts": {"activation": "$ffn_act_fn.name"},
  "defaults": {"num_experts_per_tok": 1, "moe_normalize_expert_weights": 1,
               "ffn_act_fn.name": "silu"},
  "names": {"block": "ffn.", "router": "router.layer.weight", "experts": "dbrx"}},
"gpt_oss": {"like": "_base", "width": "intermediate_size",
  "router": {"linear_bias": true},
  "experts": {"activation": "silu", "bias": true, "silu_slope": "$swiglu_alpha",
              "gate_limit": "$swiglu_limit", "up_limit": "$swiglu_limit", "up_offset": 1},
  "defaults": {"num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7},
  "leftovers": {"experts_per_token": 4},
  "choices": {"hidden_act": {"silu": {}, "swigluoai": {}}},
  "names": {"router": "router.weight", "experts": "gpt_oss"}},
"openai_privacy_filter": {"like": "gpt_oss", "names": {"experts": "fused_transposed"}},
"gemma4": {"like": "_base",
  "router": {"input_norm": true, "input_norm_epsilon": "$rms_norm_eps", "expert_scale": true},
  "experts": {"activation": "$hidden_activation"},
  "defaults": {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
  "names": {"block": "", "router": "router.proj.weight", "experts": "fused",
            "input_scale": "router.scale", "expert_scale": "router.per_expert_scale"}},
"diffusion_gemma": {"like": "gemma4"},
"switch_transformers": {"like": "_base", "width": "d_ff",
  "router": {"top_k": 1, "normalize": false, "linear_bias": "$router_bias",
             "capacity": "$expert_capacity", "capacity_scope": "sequence", "drop_policy": "latest"},
  "assumes": {"norm_topk_prob": false},
  "experts": {"type": "mlp", "activation": "$dense_act_fn"},
  "defaults": {"router_bias": false, "dense_act_fn": "relu", "expert_capacity": 64},
  "names": {"block": "layer.1.mlp.", "decoder_block": "layer.2.mlp.",
            "router": "router.classifier.weight", "experts": "switch"}},

// Softmax with groups or a selection bias.

"deepseek_v2": {"like": "_base", "shared_size": "count", "shared": {"bias": "$mlp_bias"},
  "router": {"normalize": "$norm_topk_prob", "scale": "$routed_scaling_factor"},
  "defaults": {"norm_topk_prob": false, "routed_scaling_factor": 1, "mlp_bias": false,
               "topk_method": "greedy"},
  "choices": {
    "scoring_func": {"softmax": {}},
    "topk_method": {"greedy": {}, "group_limited_greedy": {"router": {
      "node_groups": "$n_group", "max_nodes_per_token": "$topk_group", "group_score": "max"}}}}},
"deepseek_ocr2": {"like": "deepseek_v2"},
"unlimited_ocr": {"like": "deepseek_v2",
  "defaults": {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1}},
"_grouped": {"like": "_base", "shared_size": "count",
  "router": {"normalize": "$norm_topk_prob", "norm_epsilon": 1e-20,
             "scale": "$routed_scaling_factor",
             "node_groups": "$n_group", "max_nodes_per_token": "$topk_group"},
  "defaults": {"num_experts_per_tok": 8, "norm_topk_prob": true, "routed_scaling_factor": 1,
               "n_group": 1, "topk_group": 1}},
"mistral4": {"like": "_grouped", "defaults": {"num_experts_per_tok": 4},
  "names": {"experts": "fused"}},
"mistral_large4": {"like": "mistral4", "router": {"normalize": true},
  "defaults": {"norm_topk_prob": null},
  "names": {"block": "", "experts": "w123", "shared_layout": "w123"}},
"ernie4_5_moe": {"like": "_base", "shared_size": "count", "shared": {"bias": "$use_bias"},
  "router": {"selection_bias": true, "norm_floor": "$moe_norm_min"},
  "defaults": {"num_experts_per_tok": 6, "moe_norm_min": 1e-12, "use_bias": false},
  "names": {"selection_bias": "moe_statics.e_score_correction_bias"}},
"longcat_flash": {"like": "_base", "width": "expert_ffn_hidden_size",
  "router": {"selection_bias": true, "normalize": false, "scale": "$routed_scaling_factor"},
  "routed": {"identity_count": "$zero_expert_num"},
  "defaults": {"num_experts_per_tok": 12, "routed_scaling_factor": 6, "zero_expert_num": 256},
  "assumes": {"norm_topk_prob": false, "zero_expert_type": "identity"},
  "architecture": "LongcatFlashForCausalLM",
  "names": {"router": "router.classifier.weight",
            "selection_bias": "router.e_score_correction_bias"}},

// Sigmoid with a selection bias and groups.

"glm4_moe": {"like": "_grouped", "router": {"score": "sigmoid", "selection_bias": true},
  "choices": {"scoring_func": {"sigmoid": {}}, "topk_method": {"noaux_tc": {}}},
  "names": {"selection_bias": "gate.e_score_correction_bias"}},
"glm4v_moe": {"like": "glm4_moe"},
"solar_open": {"like": "glm4_moe"},
"mimo_v2_flash": {"like": "glm4_moe", "shared_size": null},
"minicpm5_moe": {"like": "glm4_moe",
  "defaults": {"num_experts_per_tok": 16, "routed_scaling_factor": 3.66}},
"dots3_note": {"like": "glm4_moe", "shared_size": "stored"},
"bailing_moe": {"like": "glm4_moe", "assumes": {"moe_router_enable_expert_bias": true},
  "names": {"selection_bias": "gate.expert_bias"}},
"bailing_hybrid": {"like": "bailing_moe",
  "routed": {"activated_limit": "$swiglu_limits", "up_limit": "$swiglu_limits"},
  "shared": {"activated_limit": "$swiglu_limits_shared", "up_limit": "$swiglu_limits_shared"},
  "defaults": {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}},
"glm4_moe_lite": {"like": "glm4_moe",
  "defaults": {"num_experts_per_tok": 4, "routed_scaling_factor": 1.8}},
"glm_moe_dsa": {"like": "glm4_moe", "defaults": {"routed_scaling_factor": 2.5}},
"glm5_next": {"like": "glm_moe_dsa", "defaults": {"swiglu_limit": 10},
  "routed": {"activation": "silu"},
  "experts": {"gate_limit": "$swiglu_limit", "up_limit": "$swiglu_limit"}},
"axk2": {"like": "glm_moe_dsa"},
"exaone_moe": {"like": "glm_moe_dsa", "names": {"selection_bias": "e_score_correction_bias"}},
"deepseek_v3": {"like": "glm_moe_dsa", "defaults": {"n_group": 8, "topk_group": 4}},
"deepseek_v32": {"like": "deepseek_v3"},
"beam": {"like": "deepseek_v3", "shared_size": null},
"kimi_k2": {"like": "deepseek_v3"},
"dots1": {"like": "glm4_moe", "choices": {"scoring_func": {"noaux_tc": {}}},
  "defaults": {"num_experts_per_tok": null, "norm_topk_prob": false}},
"kimi_linear": {"like": "glm4_moe", "defaults": {"routed_scaling_factor": 2.446},
  "names": {"block": "block_sparse_moe.", "experts": "w123"}},
"hy_v4": {"like": "glm4_moe",
  "routed": {"activation": "silu", "gate_limit": "$swiglu_limit", "up_limit": "$swiglu_limit"},
  "defaults": {"routed_scaling_factor": 2.827, "swiglu_limit": 10},
  "names": {"experts": "fused"}},
"hy_v4_vl": {"like": "hy_v4"},
"nemotron_h": {"like": "glm4_moe", "shared_size": "width", "shared": {"bias": "$mlp_bias"},
  "experts": {"type": "mlp", "activation": "$mlp_hidden_act"},
  "routed": {"latent": "$moe_latent_size"},
  "defaults": {"num_experts_per_tok": 2, "mlp_hidden_act": "relu2", "mlp_bias": false},
  "names": {"block": "mixer.", "experts": "plain", "shared_layout": "plain",
            "latent_down": "fc1_latent_proj.weight", "latent_up": "fc2_latent_proj.weight"}},

// Sigmoid with a selection bias.

"_sigmoid": {"like": "_base", "router": {"score": "sigmoid", "selection_bias": true},
  "defaults": {"num_experts_per_tok": 8},
  "assumes": {"scoring_func": "sigmoid", "use_routing_bias": true}},
"afmoe": {"like": "_sigmoid", "shared_size": "count",
  "router": {"norm_epsilon": 1e-20, "scale": "$route_scale"},
  "defaults": {"num_experts_per_tok": 6, "route_scale": 1},
  "assumes": {"route_norm": true},
  "names": {"router": "router.gate.weight", "selection_bias": "expert_bias"}},
"hy_v3": {"like": "afmoe", "router": {"scale": "$router_scaling_factor"},
  "shared": {"bias": "$mlp_bias"},
  "assumes": {"moe_router_use_sigmoid": true, "moe_router_enable_expert_bias": true},
  "defaults": {"num_experts_per_tok": 8, "router_scaling_factor": 2.826, "mlp_bias": false},
  "names": {"shared": "shared_mlp."}},
"minimax_m2": {"like": "_sigmoid", "width": "intermediate_size",
  "names": {"block": "block_sparse_moe.", "experts": "w123",
            "selection_bias": "e_score_correction_bias"}},
"minimax_m3_vl": {"like": "minimax_m2", "shared_size": "width",
  "router": {"scale": "$routed_scaling_factor"},
  "experts": {"activation": "silu", "silu_slope": "$swiglu_alpha", "up_offset": 1,
              "gate_limit": "$swiglu_limit", "up_limit": "$swiglu_limit"},
  "defaults": {"num_experts_per_tok": 4, "routed_scaling_factor": 2,
               "swiglu_alpha": 1.702, "swiglu_limit": 7},
  "choices": {"hidden_act": {"silu": {}, "swigluoai": {}}}},
"step3p7": {"like": "_sigmoid", "shared_size": "width",
  "router": {"scale": "$moe_router_scaling_factor"},
  "experts": {"activation": "silu"},
  "routed": {"activated_limit": "$swiglu_limits", "up_limit": "$swiglu_limits"},
  "shared": {"activated_limit": "$swiglu_limits_shared", "up_limit": "$swiglu_limits_shared",
             "bias": "$mlp_bias"},
  "defaults": {"moe_router_scaling_factor": 1, "mlp_bias": false},
  "assumes": {"norm_expert_weight": true, "moe_router_activation": "sigmoid"},
  "choices": {"hidden_act": {"silu": {}, "swigluoai": {}}},
  "names": {"block": "moe.", "selection_bias": "router_bias", "experts": "stacked",
            "shared": "../share_expert."}},
"step3p5": {"like": "step3p7"},
"laguna": {"like": "_sigmoid", "shared_size": "width",
  "router": {"scale": "$moe_routed_scaling_factor", "logit_cap": "$moe_router_logit_softcapping"},
  "assumes": {"moe_apply_router_weight_on_input": false},
  "names": {"selection_bias": "experts.e_score_correction_bias", "shared": "shared_expert."}},
"lfm2_moe": {"like": "_sigmoid", "experts": {"activation": "silu"},
  "router": {"selection_bias": "$use_expert_bias", "normalize": "$norm_topk_prob",
             "norm_epsilon": 1e-6, "scale": "$routed_scaling_factor"},
  "defaults": {"num_experts_per_tok": 4, "use_expert_bias": true, "norm_topk_prob": true,
               "routed_scaling_factor": 1},
  "choices": {"hidden_act": {"silu": {}}},
  "names": {"block": "feed_forward.", "selection_bias": "expert_bias", "experts": "w123"}},

// Others.

"flint": {"like": "lara_mini", "router": {"score": "sigmoid"},
  "defaults": {"num_experts_per_tok": 6}},
"kolibri1": {"like": "qwen3_moe", "shared_size": "width",
  "router": {"type": "biased_logits", "score": "sigmoid", "selection_bias": true},
  "defaults": {"num_experts_per_tok": 6},
  "names": {"selection_bias": "../moe.router.expert_bias"}},
"kolibri1_1": {"like": "kolibri1"},
"llama4": {"like": "_base", "width": "intermediate_size", "shared_size": "one",
  "assumes": {"norm_topk_prob": false},
  "router": {"score": "sigmoid", "normalize": false}, "routed": {"weigh_input": true},
  "defaults": {"num_experts_per_tok": 1},
  "names": {"block": "feed_forward.", "router": "router.weight",
            "experts": "fused_transposed", "shared": "shared_expert."}},
"cohere2_moe": {"like": "_base", "width": "intermediate_size", "shared_size": "count",
  "defaults": {"num_experts_per_tok": 2, "norm_topk_prob": true,
               "expert_selection_fn": "softmax",
               "shared_expert_combination_strategy": "average"},
  "choices": {
    "expert_selection_fn": {
      "softmax": {}, "sigmoid": {"router": {"score": "sigmoid", "normalize": "$norm_topk_prob"}}},
    "shared_expert_combination_strategy": {"sum": {}, "average": {"average": true}}}},
"deepseek_v4": {"like": "_base", "shared_size": "one", "shared": {"bias": "$mlp_bias"},
  "router": {"selection_bias": true, "normalize": "$norm_topk_prob", "norm_epsilon": 1e-20,
             "scale": "$routed_scaling_factor"},
  "experts": {"gate_limit": "$swiglu_limit", "up_limit": "$swiglu_limit"},
  "defaults": {"num_experts_per_tok": 6, "routed_scaling_factor": 1.5, "swiglu_limit": 10,
               "scoring_func": "sqrtsoftplus", "norm_topk_prob": true, "mlp_bias": false},
  "choices": {
    "scoring_func": {"sqrtsoftplus": {"router": {"score": "sqrt_softplus"}},
                     "sigmoid": {"router": {"score": "sigmoid"}}},
    "mlp_layer_types": {"moe": {}, "hash_moe": {"router": {"type": "hash"}}}},
  "names": {"block": "ffn.", "selection_bias": "gate.bias", "table": "gate.tid2eid",
            "experts": "w123", "shared_layout": "w123"}},
"deepseek_v41": {"like": "deepseek_v4", "assumes": {"gate_temp": 1},
  "names": {"image_bias": "gate.bias_vl"}},
"axk1": {"refuse": "it normalises the output of its MoE block"},
"doge": {"refuse": "its experts are single neurons, found by product keys"},
"ergo": {"refuse": "it normalises the output of each expert"},
"ernie4_5_vl_moe": {"refuse": "it has one router and set of experts for text, and another for images"},
"inkling": {"refuse": "its router also weighs the shared experts"},
"inkling2": {"refuse": "its experts cap their gate and up values with tanh"},
"inkling2_loop": {"like": "inkling2"},
"muse_spark": {"like": "ergo"},
"nllb-moe": {"refuse": "it normalises a token's weights after full experts have dropped some"},
"zaya": {"refuse": "its router is a network that carries state from layer to layer"}
})json";

const Json::Value& Rows() {
  static const absl::NoDestructor<Json::Value> rows(ParseJson(kRows).value());
  return *rows;
}

Json::Value Resolve(const Json::Value& row) {
  if (!row.isMember("like")) return row;
  Json::Value resolved = Resolve(Rows()[row["like"].asString()]);
  Amend(resolved, row);
  return resolved;
}

bool IsAbstract(std::string_view name) { return absl::StartsWith(name, "_"); }

}  // namespace

std::vector<std::string> FamilyNames() {
  std::vector<std::string> names = Rows().getMemberNames();
  std::erase_if(names, [](const std::string& name) {
    return IsAbstract(name) || FindFamily(name).isMember("refuse");
  });
  return names;
}

std::string FamilyOfArchitecture(const Json::Value& architecture) {
  for (const std::string& name : Rows().getMemberNames()) {
    if (architecture.isString() && Rows()[name]["architecture"] == architecture)
      return name;
  }
  return "";
}

Json::Value FindFamily(const std::string& model_type) {
  return IsAbstract(model_type) ? Json::Value() : Resolve(Rows()[model_type]);
}

void Amend(Json::Value& row, const Json::Value& patch) {
  for (const std::string& key : patch.getMemberNames()) {
    if (patch[key].isNull()) {
      row.removeMember(key);
    } else if (patch[key].isObject() && row[key].isObject()) {
      Amend(row[key], patch[key]);
    } else {
      row[key] = patch[key];
    }
  }
}

std::vector<std::string> SpellingsOf(std::string_view key) {
  for (const std::string_view group : kSpellings) {
    std::vector<std::string> spellings = absl::StrSplit(group, ' ');
    if (spellings.front() == key) return spellings;
  }
  return {std::string(key)};
}

}  // namespace moe::pretrained
