"""Writes a checkpoint with the shapes of Qwen3-30B-A3B and random weights, a layer at a time.

In bf16 it takes 61 GB, and with --fp8, which stores the experts as that model's FP8 release does,
32 GB.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

POOL = torch.randn(1 << 24) * 0.02  # Drawing each weight would take minutes.
POOLS = {
    torch.bfloat16: POOL.bfloat16(),
    torch.float8_e4m3fn: (POOL * 2048).to(torch.float8_e4m3fn),
}


def drawn(rows: int, cols: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    if rows * cols > len(POOL) // 2:
        return torch.cat([drawn(len(part), cols, dtype) for part in torch.arange(rows).split(1024)])
    start = int(torch.randint(len(POOL) - rows * cols, ()))
    return POOLS[dtype][start : start + rows * cols].view(rows, cols).clone()


def stored(name: str, shape: torch.Size, fp8: bool) -> dict[str, Tensor]:
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    if len(shape) == 2:  # Large embeddings keep tokens distinct, and so the load even.
        return {name: drawn(*shape) * (1500 if "embed" in name else 1)}
    module, _, matrices = name.removesuffix("_proj").rpartition(".")
    rows, cols = shape[1] // len(matrices.split("_")), shape[2]
    tensors = {}
    for expert in range(shape[0]):
        for matrix in matrices.split("_"):
            key = f"{module}.{expert}.{matrix}_proj.weight"
            tensors[key] = drawn(rows, cols, torch.float8_e4m3fn if fp8 else torch.bfloat16)
            if fp8:
                tensors[f"{key}_scale_inv"] = torch.full((rows // 128, cols // 128), 1 / 2048)
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--fp8", action="store_true")
    options = parser.parse_args()
    config = Qwen3MoeConfig(
        num_hidden_layers=options.layers,
        vocab_size=151936 * options.layers // 48,
        head_dim=128,
        norm_topk_prob=True,
        dtype="bfloat16",
    )
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(config)
    if options.fp8:
        config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(options.folder)
    shards: dict[str, dict[str, torch.Size]] = {}
    for name, parameter in model.named_parameters():
        part = name.split(".")[2] if ".layers." in name else "rest"
        shards.setdefault(f"model-{part}.safetensors", {})[name] = parameter.shape
    places: dict[str, str] = {}
    for file, shapes in shards.items():
        tensors = {k: v for item in shapes.items() for k, v in stored(*item, options.fp8).items()}
        save_file(tensors, options.folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": places}
    (options.folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    main()
