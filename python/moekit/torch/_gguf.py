"""What transformers needs to know of a GGUF file, whose matrices the core reads itself."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from moekit import _core

# By architecture: the model_type, the module that holds the experts, and its router.
_FAMILIES = {
    "gpt-oss": ("gpt_oss", "mlp", "router"),
    "granitemoe": ("granitemoe", "block_sparse_moe", "router"),
    "llama": ("mixtral", "mlp", "gate"),
    "olmoe": ("olmoe", "mlp", "gate"),
    "qwen2moe": ("qwen2_moe", "mlp", "gate"),
    "qwen3moe": ("qwen3_moe", "mlp", "gate"),
}
_COUNTS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_experts_per_tok": "expert_used_count",
    "num_hidden_layers": "block_count",
    "num_key_value_heads": "attention.head_count_kv",
}
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "logits_scaling": "logit_scale",
    "residual_multiplier": "residual_scale",
}
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "{block}.{router}",
    "ffn_gate_inp_shexp": "{block}.shared_expert_gate",
    "ffn_gate_shexp": "{block}.shared_expert.gate_proj",
    "ffn_up_shexp": "{block}.shared_expert.up_proj",
    "ffn_down_shexp": "{block}.shared_expert.down_proj",
}


def rename(stored: str, config: Any) -> str:
    _, block, router = next(row for row in _FAMILIES.values() if row[0] == config.model_type)
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.weight|\.bias)?", stored)
    layer, module, suffix = match.groups() if match else (None, stored, "")
    prefix = "" if layer is None else f"model.layers.{layer}."
    if module.endswith("_exps"):
        return f"{prefix}{block}.experts{suffix}"
    if module == "attn_sinks":
        return f"{prefix}self_attn.sinks"
    if module not in _MODULES:
        raise ValueError(f"a {config.model_type} model has no use for the tensor {stored!r}")
    return prefix + _MODULES[module].format(block=block, router=router) + suffix


def row_order(name: str, config: Any) -> Any:
    """For these families llama.cpp puts the two rows that turn together side by side."""
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    count = heads.get(name.rpartition(".")[2])
    if count is None or config.model_type not in ("granitemoe", "mixtral"):
        return slice(None)
    return np.arange(count * config.head_dim).reshape(count, -1, 2).swapaxes(1, 2).flatten()


def _rope(number: Any, kind: str | None, path: Path) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": number("rope.freq_base")}
    if kind in (None, "none"):
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"{path}: rope.scaling.type is {kind!r}, but must be linear or yarn")
    rope |= {"rope_type": kind, "factor": number("rope.scaling.factor")}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = int(
            number("rope.scaling.original_context_length")
        )
    return rope


def read(path: Path, changes: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    """The config, which takes its keys out of `changes`, and the tensors that are vectors."""
    file = _core.Gguf.open(path)
    architecture, shapes = file.text("general.architecture"), file.shapes()
    if architecture not in _FAMILIES:
        raise ValueError(
            f"{path}: load_model does not know the architecture {architecture!r}, only "
            f"{', '.join(_FAMILIES)}; llama.cpp runs the others with `moe wrap`"
        )
    stored = _core.Model.open(path)
    stored.experts()  # Checks what follows.

    def number(key: str, fallback: float | None = None) -> float:
        return file.number(f"{architecture}.{key}", fallback)

    family = _FAMILIES[architecture][0]
    keys: dict[str, Any] = {name: int(number(key)) for name, key in _COUNTS.items()}
    count, _, width = shapes["blk.0.ffn_down_exps.weight"]
    keys |= {
        "vocab_size": shapes["token_embd.weight"][0],
        "head_dim": shapes["blk.0.attn_q.weight"][0] // keys["num_attention_heads"],
        "rms_norm_eps": number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(number, file.text(f"{architecture}.rope.scaling.type"), path),
        "tie_word_embeddings": "output.weight" not in shapes,
        "num_experts" if family.startswith(("qwen", "olmoe")) else "num_local_experts": count,
        "moe_intermediate_size" if family.startswith("qwen") else "intermediate_size": width,
        "dtype": torch.float32,
    }
    for token in "bos", "eos", "padding":
        found = int(file.number(f"tokenizer.ggml.{token}_token_id", -1))
        keys[f"{token[:3]}_token_id"] = None if found < 0 else found
    if family == "granitemoe":
        keys |= {name: number(key) for name, key in _GRANITE_SCALES.items()}
    elif family == "gpt_oss":
        keys["sliding_window"] = int(number("attention.sliding_window"))
        keys["rope_parameters"] |= (
            {"truncate": False} if "factor" in keys["rope_parameters"] else {}
        )
    elif family == "qwen2_moe":
        keys["shared_expert_intermediate_size"] = shapes["blk.0.ffn_down_shexp.weight"][1]
    elif family == "qwen3_moe":
        keys["norm_topk_prob"] = True
    known = AutoConfig.for_model(family)
    own = [key for key in changes if hasattr(known, key) and key != "dtype"]
    config = AutoConfig.for_model(family, **keys | {key: changes.pop(key) for key in own})
    vectors = {}
    for name, shape in shapes.items():
        key = rename(name, config)
        if len(shape) == 1 and not name.endswith("_shexp.weight"):
            vectors[key] = torch.from_numpy(stored.dense(name).floats(1))[0]
    return config, vectors
