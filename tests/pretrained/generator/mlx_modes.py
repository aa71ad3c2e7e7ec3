"""Matrices that MLX itself quantises and dequantises, under the names that mlx-lm gives them."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor


def options(bits: int, group_size: int = 32, mode: str = "affine") -> dict[str, Any]:
    return {"bits": bits, "group_size": group_size, "mode": mode}


def module_of(name: str) -> str:
    """The experts of a block are one module."""
    return re.sub(r"experts\.\d+\.", "switch_mlp.", name).removesuffix(".weight")


def quantize(values: Tensor, how: dict[str, Any], half: bool) -> tuple[dict[str, Tensor], Tensor]:
    ours, theirs = (torch.float16, mx.float16) if half else (torch.bfloat16, mx.bfloat16)
    codes, *rest = mx.quantize(mx.array(values.float().numpy()).astype(theirs), **how)
    # In f32, so that no product is rounded.
    wide = [each.astype(mx.float32) if how["mode"] == "affine" else each for each in rest]
    exact = mx.dequantize(codes, *wide, **how, dtype=mx.float32)
    tensors = [torch.from_numpy(np.array(each)) for each in (codes, *wide)]
    narrow = [each.to(ours) if each.is_floating_point() else each for each in tensors]
    stored = dict(zip(("weight", "scales", "biases"), narrow, strict=False))
    return stored, torch.from_numpy(np.array(exact))


@dataclass(frozen=True)
class Recipe:
    family: str
    usual: dict[str, Any]
    own: dict[str, dict[str, Any]]
    """By module, within layer 1."""
    half: bool = False
    matrices: str = r"_proj(\.weight)?$"

    @property
    def config(self) -> dict[str, Any]:
        return self.usual | {f"model.layers.1.{name}": how for name, how in self.own.items()}

    def scheme(self, name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        how = self.config.get(module_of(name), self.usual)
        fused = values.ndim == 3  # gpt-oss's, which have a row for each input.
        stored, exact = quantize(values.mT.contiguous() if fused else values, how, self.half)
        module = name.removesuffix(".weight")
        tensors = {f"{module}.{leaf}": tensor for leaf, tensor in stored.items()}
        return tensors, exact.mT.contiguous() if fused else exact


def arrange(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    gated = any("gate_proj" in name for name in tensors)
    arranged: dict[str, Tensor] = {}
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for stored, tensor in tensors.items():
        name = stored.replace("_proj_bias", "_proj.bias")
        if expert := re.search(r"experts\.(\d+)\.", name):
            name = name.replace(expert[0], "switch_mlp.")
            if not gated:
                name = name.replace("up_proj", "fc1").replace("down_proj", "fc2")
            stacks[name][int(expert[1])] = tensor
        elif "gate_up_proj" in name:
            for first, part in enumerate(("gate", "up")):
                arranged[name.replace("gate_up", part)] = tensor[:, first::2].contiguous()
        else:
            arranged[name] = tensor
    return arranged | {
        name: torch.stack([stack[i] for i in range(len(stack))]) for name, stack in stacks.items()
    }


RECIPES = {
    "mlx_mixed": Recipe(
        "deepseek_v3",
        options(3),
        {
            "mlp.switch_mlp.down_proj": options(6, 64),
            "mlp.shared_experts.gate_proj": options(5),
            "mlp.shared_experts.up_proj": options(5),
            "mlp.shared_experts.down_proj": options(2),
        },
    ),
    "mlx_f16": Recipe(
        "qwen2_moe",
        options(4),
        {"mlp.gate": options(8), "mlp.shared_expert_gate": options(8)},
        half=True,
        matrices=r"(_proj|gate)\.weight$",
    ),
    "mlx_mxfp4": Recipe(
        "gpt_oss", options(4, 32, "mxfp4"), {"mlp.experts.down_proj": options(8, 32, "mxfp8")}
    ),
    "mlx_nvfp4": Recipe("nemotron_h", options(4, 16, "nvfp4"), {}),
}
