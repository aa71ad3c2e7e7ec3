"""load_model on GGUF files, written with the names of llama.cpp's own package."""

import gguf
import numpy as np
import pytest
import torch
from test_loading import formats, logits
from test_transformers import tiny
from torch.testing import assert_close

import moekit

ARCHITECTURES = {
    "gpt_oss": "gpt-oss",
    "granitemoe": "granitemoe",
    "mixtral": "llama",
    "olmoe": "olmoe",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}
CHANGES = {
    "gpt_oss": {"sliding_window": 4, "initializer_range": 0.2},
    "granitemoe": {"logits_scaling": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3},
    "qwen2_moe": {"shared_expert_intermediate_size": 64},
    "qwen3_moe": {"norm_topk_prob": True, "tie_word_embeddings": True},
}


def tensors_of(model, architecture):
    config = model.config
    number = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for key, tensor in model.named_parameters():
        if ".experts." in key:
            layer, kind = key.split(".")[2], "bias" if key.endswith("bias") else "weight"
            if architecture == "gpt-oss":
                tensor = tensor.mT if kind == "weight" else tensor
                halves = tensor[:, ::2], tensor[:, 1::2]
            else:
                halves = tensor.chunk(2, 1)
            parts = {"down": tensor} if "down" in key else {"gate": halves[0], "up": halves[1]}
            yield from ((f"blk.{layer}.ffn_{m}_exps.{kind}", part) for m, part in parts.items())
            continue
        if architecture in ("llama", "granitemoe") and key.endswith(
            ("q_proj.weight", "k_proj.weight")
        ):
            tensor = tensor.unflatten(0, (2, 2, -1)).transpose(1, 2).flatten(0, 2)
        key = key.replace("block_sparse_moe.router", "mlp.gate").replace("sinks", "sinks.weight")
        yield names.get_name(key, (".weight", ".bias")), tensor.squeeze()


def write(model, path, quantised):
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    file = gguf.GGUFWriter(path, architecture)
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_expert_count(8)
    file.add_expert_used_count(2)
    file.add_head_count(2)
    file.add_head_count_kv(2)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if architecture == "gpt-oss":
        file.add_sliding_window(config.sliding_window)
        file.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        file.add_rope_scaling_factor(config.rope_parameters["factor"])
        file.add_rope_scaling_orig_ctx_len(4096)
    if architecture == "granitemoe":
        file.add_attention_scale(config.attention_multiplier)
        file.add_embedding_scale(config.embedding_multiplier)
        file.add_residual_scale(config.residual_multiplier)
        file.add_logit_scale(config.logits_scaling)
    for name, tensor in tensors_of(model, architecture):
        values = np.ascontiguousarray(tensor.detach().numpy())
        if quantised and values.ndim > 1 and "inp" not in name and name.endswith("weight"):
            kind = gguf.GGMLQuantizationType.Q8_0
            file.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            file.add_tensor(name, values)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_file_gives_its_models_logits(family, tmp_path):
    sizes = {"intermediate_size": 32, "moe_intermediate_size": 32}
    stock = tiny(family, **sizes | CHANGES.get(family, {}))
    write(stock, tmp_path / "f32.gguf", False)
    model, info = moekit.load_model(tmp_path / "f32.gguf", output_loading_info=True)
    assert not any(info.values())
    assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-4)

    write(stock, tmp_path / "q8.gguf", True)
    model = moekit.load_model(tmp_path, gguf_file="q8.gguf", memory="1MiB")
    assert formats(model)["lm_head.weight"] == "q8_0"
    assert (logits(model) - logits(stock)).abs().median() < 0.1 * logits(stock).abs().median()
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(moekit.load_model(tmp_path / "saved")), logits(model))
