"""Builds, evaluates and saves one MoE layer with transformers."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from families import SELECTION_BIAS, VOCAB, Family, Options, Routing, Variant
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


def by_field_name(values: Mapping[str, Any]) -> Options:
    """Expand space-separated spellings of the same config field."""
    return {name: value for names, value in values.items() for name in names.split()}


def text_sizes(v: Variant) -> Options:
    return by_field_name(
        {
            "hidden_size d_model": v.hidden,
            "num_hidden_layers num_layers n_layers": v.layers,
            "intermediate_size moe_intermediate_size expert_ffn_hidden_size d_ff": v.inter,
            "shared_expert_intermediate_size shared_intermediate_size": v.shared_inter,
            "moe_shared_expert_intermediate_size share_expert_dim": v.shared_inter,
            "n_shared_experts num_shared_experts moe_num_shared_experts": v.shared_count,
            "num_experts num_local_experts n_routed_experts moe_num_experts": v.experts,
            "num_experts_per_tok moe_topk moe_k top_k_experts": v.top_k,
            "n_group": v.groups,
            "topk_group": v.top_groups,
            "routed_scaling_factor route_scale router_scaling_factor": v.scale,
            "moe_routed_scaling_factor moe_router_scaling_factor": v.scale,
            "swiglu_limit": v.clamp,
            "swiglu_alpha": v.pick(1.702, 1.2),
            "first_k_dense_replace num_dense_layers": 1,
            "vocab_size vocab_size_per_layer_input": VOCAB,
            "pad_token_id bos_token_id eos_token_id": 0,
            "num_attention_heads num_key_value_heads num_heads n_heads o_groups index_n_heads": 2,
            "linear_num_key_heads linear_num_value_heads linear_num_heads": 2,
            "index_num_heads": 1,
            "q_lora_rank kv_lora_rank o_lora_rank": 16,
            "ffn_hidden_size intermediate_size_mlp dense_intermediate_size": 32,
        }
    )


TOWER_SIZES = by_field_name(
    {
        "hidden_size intermediate_size out_hidden_size mlp_dim projection_intermediate_size": 32,
        "vision_output_dim projector_input_dim projector_output_dim": 32,
        "num_hidden_layers depth": 1,
        "num_attention_heads num_key_value_heads num_heads": 2,
    }
)


def fields_of(config_class: type[PreTrainedConfig], values: Options) -> Options:
    names = {f.name for f in dataclasses.fields(config_class)}
    return {name: value for name, value in values.items() if name in names}


def small_tower(config: PreTrainedConfig) -> Options:
    """Shrink a vision or audio config, which only has to exist."""
    children = {name: getattr(config, name) for name in config.sub_configs}
    nested = {name: small_tower(child) for name, child in children.items() if child is not None}
    return {"model_type": config.model_type} | fields_of(type(config), TOWER_SIZES) | nested


def small_config(
    config_class: type[PreTrainedConfig], family: Family, v: Variant
) -> PreTrainedConfig:
    if "thinker_config" in config_class.sub_configs:
        inner = dataclasses.replace(family, outer=lambda v: {})
        thinker = small_config(type(config_class().thinker_config), inner, v)
        return config_class(thinker_config=thinker.to_dict(), **family.outer(v))
    if "text_config" not in config_class.sub_configs:
        return config_class(
            **fields_of(config_class, text_sizes(v)) | family.options(v) | family.outer(v)
        )
    default = config_class()
    text_class = type(default.text_config)
    text = (
        {"model_type": text_class.model_type}
        | fields_of(text_class, text_sizes(v))
        | family.options(v)
    )
    children = {
        name: getattr(default, name) for name in config_class.sub_configs if name != "text_config"
    }
    towers = {name: small_tower(child) for name, child in children.items() if child is not None}
    return config_class(**{"text_config": text} | towers | family.outer(v))


TOWER = re.compile(r"vis(ion|ual)|vit\.|audio|qwen2_model|sam_model")


def find_layer(model: nn.Module, family: Family, v: Variant) -> nn.Module:
    pattern = re.compile(rf"(^|\.){family.layer_path.format(layer=v.layer)}$")
    (layer,) = [
        m for name, m in model.named_modules() if pattern.search(name) and not TOWER.search(name)
    ]
    return layer


@torch.no_grad()
def randomise(layer: nn.Module, family: Family, v: Variant) -> None:
    """Fill the layer with values that the variant's storage type holds exactly."""
    for name, tensor in layer.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), v.experts).argsort()[:, : v.top_k])
        elif SELECTION_BIAS.search(name):
            tensor.normal_(*family.bias)
        elif tensor.is_floating_point():
            if name.endswith("bias"):
                tensor.normal_(0.0, 0.5)
            elif name.endswith("router.scale"):  # Gemma divides the router input by sqrt(H).
                tensor.uniform_(0.6, 1.4).mul_(math.sqrt(v.hidden))
            elif tensor.ndim < 2:
                tensor.uniform_(0.6, 1.4)
            else:
                gain = family.gain if name.endswith("gate_up_proj") else 1.5
                tensor.normal_(0.0, gain / math.sqrt(v.hidden))
            tensor.copy_(tensor.to(v.dtype))


def forward(
    layer: nn.Module, family: Family, x: Tensor, ids: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the chosen experts in ascending order, and their weights."""
    seen: list[Routing] = []
    tap = layer.get_submodule(family.block).get_submodule(family.tap)
    with tap.register_forward_hook(
        lambda module, args, out: seen.append(family.routing(args, out, module))
    ):
        output = family.run(layer, family, x, ids)
    ((chosen, weights),) = seen
    chosen, order = chosen.sort()
    return output, chosen, weights.detach().gather(1, order)


@torch.no_grad()
def decisive_tokens(layer: nn.Module, family: Family, v: Variant) -> tuple[Tensor, Tensor]:
    """Draw tokens, keeping those whose routing survives 48 perturbations of 1%."""
    x = torch.randn(6 * v.tokens, v.hidden)
    ids = torch.randint(VOCAB, (len(x),))
    _, chosen, weights = forward(layer, family, x, ids)
    stable = torch.ones(len(x), dtype=torch.bool)
    for _ in range(48):
        _, moved, moved_weights = forward(layer, family, x + 0.01 * torch.randn_like(x), ids)
        stable &= ((moved == chosen) & ((moved_weights - weights).abs() <= 0.1 * weights)).all(1)
    if stable.sum() < v.tokens:
        raise RuntimeError(f"only {int(stable.sum())} of {len(x)} tokens route decisively")
    return x[stable][: v.tokens], ids[stable][: v.tokens]


def evaluate(
    layer: nn.Module, family: Family, v: Variant, x: Tensor, ids: Tensor, grad_output: Tensor
) -> dict[str, Tensor]:
    x = x.clone().requires_grad_()
    block = layer.get_submodule(family.block)
    output, chosen, weights = forward(layer, family, x, ids)
    grad_input, grad_router = torch.autograd.grad(
        output, [x, block.get_parameter(family.router)], grad_output
    )
    case = {
        "input": x,
        "output": output,
        "topk_ids": chosen.int(),
        "topk_weights": weights * family.late_scale(v),
        "grad_output": grad_output,
        "grad_input": grad_input,
        "grad.router": grad_router,
    }
    if getattr(block, "is_hash", False):
        case["input_ids"] = ids.int()
    return {name: tensor.detach().contiguous() for name, tensor in case.items()}


def save_full_model(
    model: PreTrainedModel, family: Family, v: Variant, sharded: bool, folder: Path
) -> None:
    """Save in the variant's storage type; selection biases stay float32, as they are published."""
    layout = family.layout(v)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if layout == "fused_transposed" and name.endswith(
            ("experts.gate_up_proj", "experts.down_proj")
        ):
            tensor.data = tensor.data.mT.contiguous()
        if tensor.is_floating_point() and not SELECTION_BIAS.search(name):
            tensor.data = tensor.data.to(v.dtype)
    model.config.get_text_config().dtype = v.dtype
    shard_size = "8KB" if sharded else "5GB"
    model.save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=layout == "converted"
    )
    path = folder / "config.json"
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    for saved, published in family.hub_keys.items():
        text[published] = text.pop(saved)
    write_json(path, config)


def reload(model_class: type[PreTrainedModel], folder: Path) -> PreTrainedModel:
    model, info = model_class.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    if any(info.values()):
        raise RuntimeError(f"the saved model does not reload cleanly: {info}")
    return model.eval()


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_stripped(full: Path, family: Family, v: Variant, out: Path) -> None:
    """Copy the config and the MoE layer's tensors, keeping the split into shards."""
    pattern = re.compile(rf"(^|\.){family.layer_path.format(layer=v.layer)}\.({family.stored})\.")

    def wanted(name: str) -> bool:
        # LongCat allocates unused gate and up matrices for its identity experts.
        expert = re.search(r"\.experts\.(\d+)\.", name)
        unused = expert is not None and int(expert[1]) >= v.experts
        return bool(pattern.search(name)) and not TOWER.search(name) and not unused

    files = sorted(full.glob("*.safetensors"))
    kept = [{name: t for name, t in load_file(path).items() if wanted(name)} for path in files]
    shards = [shard for shard in kept if shard]
    if not shards:
        raise RuntimeError("no stored tensor belongs to the MoE layer")
    shutil.copyfile(full / "config.json", out / "config.json")
    if len(files) == 1:
        save_file(shards[0], out / "model.safetensors", {"format": "pt"})
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file(shard, out / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    size = sum(t.nbytes for shard in shards for t in shard.values())
    write_json(
        out / "model.safetensors.index.json",
        {"metadata": {"total_size": size}, "weight_map": weight_map},
    )
