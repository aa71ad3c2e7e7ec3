"""Small models with random weights, which llama.cpp can run."""

import subprocess
from pathlib import Path

import gguf
import numpy as np

WIDTH, EXPERTS, USED, HEADS, LAYERS = 256, 8, 3, 4, 2
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


class Writer(gguf.GGUFWriter):
    rng = np.random.default_rng(0)

    def add_random(self, name: str, *shape: int, size: float = 1) -> None:
        values = self.rng.standard_normal(shape, np.float32) * (size / shape[-1] ** 0.5)
        self.add_tensor(name, values)

    def finish(self) -> None:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()


def write_model(path: Path, architecture: str, kind: str) -> None:
    """`architecture` is qwen3moe or gpt-oss, and `kind` is one of llama-quantize's."""
    floats = path.with_suffix(".f32")
    file = Writer(floats, architecture)
    file.add_block_count(LAYERS)
    file.add_context_length(512)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(WIDTH)
    file.add_expert_feed_forward_length(WIDTH)
    file.add_expert_count(EXPERTS)
    file.add_expert_used_count(USED)
    file.add_head_count(HEADS)
    file.add_head_count_kv(HEADS)
    file.add_sliding_window(128)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("llama")
    file.add_token_list(TOKENS)
    file.add_token_types([2, 3, 3] + [6] * 256)

    def add_norm(name: str, width: int = WIDTH) -> None:
        file.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))

    file.add_random("token_embd.weight", len(TOKENS), WIDTH, size=8)
    file.add_random("output.weight", len(TOKENS), WIDTH)
    add_norm("output")
    matrices = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    matrices |= {f"ffn_{name}_exps": (EXPERTS, WIDTH, WIDTH) for name in ("gate", "up", "down")}
    matrices["ffn_gate_inp"] = (EXPERTS, WIDTH)
    for block in (f"blk.{layer}." for layer in range(LAYERS)):
        add_norm(block + "attn")
        for name, shape in matrices.items():
            file.add_random(f"{block}{name}.weight", *shape, size=3 if "exps" in name else 1)
            if architecture == "gpt-oss":
                file.add_random(f"{block}{name}.bias", *shape[:-1], size=4)
        if architecture == "gpt-oss":
            add_norm(block + "post_attention")
            file.add_random(block + "attn_sinks.weight", HEADS)
        else:
            add_norm(block + "ffn")
            add_norm(block + "attn_q", WIDTH // HEADS)
            add_norm(block + "attn_k", WIDTH // HEADS)
    file.finish()
    subprocess.run(["llama-quantize", floats, path, kind, "2"], check=True, capture_output=True)


def write_adapter(path: Path) -> None:
    """A LoRA for the qwen3moe model."""
    rank = 8
    file = Writer(path, "qwen3moe")
    file.add_type("adapter")
    file.add_string("adapter.type", "lora")
    file.add_float32("adapter.lora.alpha", rank)
    for name, experts in (("attn_v", ()), ("ffn_up_exps", (EXPERTS,))):
        file.add_random(f"blk.0.{name}.weight.lora_a", *experts, rank, WIDTH)
        file.add_random(f"blk.0.{name}.weight.lora_b", *experts, WIDTH, rank, size=2)
    file.finish()
