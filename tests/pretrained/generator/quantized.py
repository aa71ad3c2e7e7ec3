"""Quantises a saved layer as publishers do.

A scheme takes a matrix's name and values. It returns the tensors to store, and the values that
transformers (or compressed-tensors, to which it leaves that format) makes of them.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from checkpoints import write_json
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Scheme = Callable[[str, Tensor], tuple[dict[str, Tensor], Tensor]]


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8(rows: int | None, cols: int | None, scale_name: str, powers: bool = False) -> Scheme:
    """A scale for each tile; None is the whole side. "$" in `scale_name` is the matrix's name."""

    def scheme(name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        *stack, height, width = values.shape
        r, c = rows or height, cols or width
        tiles = values.float().reshape(*stack, height // r, r, width // c, c)
        scales = tiles.abs().amax((-3, -1)) / 448
        if powers:
            scales = scales.log2().ceil().exp2()
        codes = (tiles / scales[..., None, :, None]).reshape(values.shape).to(torch.float8_e4m3fn)
        if powers:
            scales = scales.to(torch.float8_e8m0fnu)
        full_name = scale_name.replace("$", name).replace("weight.scale", "scale")
        return {name: codes, full_name: scales}, dequantize(codes, scales)

    return scheme


def random_fp4(*shape: int) -> tuple[Tensor, Tensor]:
    """Bytes of two E2M1 codes in blocks of 16, and an exponent for each block."""
    blocks = (*shape[:-1], shape[-1] // 32)
    codes = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
    return codes, torch.randint(121, 125, blocks, dtype=torch.uint8)


def gpt_oss_fp4(name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    blocks, scales = random_fp4(*values.mT.shape)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def deepseek_v4_fp4(name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    if "shared" in name:
        return fp8(32, 32, "$.scale", powers=True)(name, values)
    blocks, exponents = random_fp4(*values.shape)
    codes, scales = blocks.flatten(-2).view(torch.int8), exponents.view(torch.float8_e8m0fnu)
    return {name: codes, name.replace("weight", "scale"): scales}, dequantize(codes, scales)


def int4_weights(symmetric: bool) -> dict[str, Any]:
    return {
        "num_bits": 4,
        "type": "int",
        "strategy": "group",
        "group_size": 32,
        "symmetric": symmetric,
    }


def int4(symmetric: bool) -> Scheme:
    config = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(**int4_weights(symmetric))
    )

    def scheme(name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        if "shared" in name:
            return {name: values}, values
        scales = values.unflatten(1, (-1, 32)).abs().amax(-1) / 7.5
        zeros = torch.randint(-2, 3, scales.shape, dtype=torch.int8) * (not symmetric)
        state = {"weight": values, "weight_scale": scales, "weight_zero_point": zeros}
        packed = PackedQuantizationCompressor.compress(state, config)
        # With bf16 scales the library would round each product to bf16.
        wide = packed | {"weight_scale": scales.float()}
        stored = {name.removesuffix("weight") + key: tensor for key, tensor in packed.items()}
        return stored, PackedQuantizationCompressor.decompress(wide, config)["weight"]

    return scheme


def fp8_config(block: list[int] | None) -> dict[str, Any]:
    return {"quant_method": "fp8", "weight_block_size": block}


def compressed_config(layout: str, weights: dict[str, Any]) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@dataclass(frozen=True)
class Quantized:
    family: str
    scheme: Scheme
    config: dict[str, Any]
    changes: dict[str, Any] = field(default_factory=dict)
    """To the sizes that the quantised cases share."""

    def apply(self, case: Path, full: Path) -> None:
        """Quantises the experts in `case`, and puts their dequantised values in `full`."""
        stored, model = {}, load_file(full / "model.safetensors")
        for name, values in load_file(case / "model.safetensors").items():
            if re.search(r"(_proj|\.w[123])(\.weight)?$", name):
                tensors, model[name] = self.scheme(name, values)
                stored |= {key: tensor.contiguous() for key, tensor in tensors.items()}
            else:
                stored[name] = values
        save_file(stored, case / "model.safetensors")
        save_file({key: t.clone() for key, t in model.items()}, full / "model.safetensors")
        config = json.loads((case / "config.json").read_text())
        write_json(case / "config.json", config | {"quantization_config": self.config})


FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
QUANTIZED = {
    "fp8": Quantized("deepseek_v3", fp8(16, 32, "$_scale_inv"), fp8_config([16, 32])),
    "fp8_transposed": Quantized("qwen3_vl_moe", fp8(32, 32, "$_scale_inv"), fp8_config([32, 32])),
    "fp8_whole": Quantized("mistral4", fp8(None, None, "$_scale_inv"), fp8_config(None)),
    "fp8_rows": Quantized(
        "mixtral", fp8(1, None, "$_scale"), compressed_config("float-quantized", FP8_ROWS)
    ),
    "fp4": Quantized("deepseek_v4", deepseek_v4_fp4, fp8_config([32, 32])),
    # The gradient jumps at the clamp, so no pre-activation may lie within rounding of it.
    "mxfp4": Quantized("gpt_oss", gpt_oss_fp4, {"quant_method": "mxfp4"}, {"clamp": 6.3}),
    "int4": Quantized(
        "deepseek_v3", int4(True), compressed_config("pack-quantized", int4_weights(True))
    ),
    "int4_asymmetric": Quantized(
        "qwen3_moe", int4(False), compressed_config("pack-quantized", int4_weights(False))
    ),
}
