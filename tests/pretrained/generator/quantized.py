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

import awq_gptq
import mlx_modes
import torch
from checkpoints import write_json
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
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


def nvfp4(modelopt: bool) -> Scheme:
    """ModelOpt multiplies by a matrix's second scale, and compressed-tensors divides."""

    def scheme(name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        rows, cols = values.shape
        codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8)
        scales = (448 * torch.rand(rows, cols // 16) ** 4).to(torch.float8_e4m3fn)
        whole = values.float().abs().max() / (6 * 448)
        stored = {f"{name}_scale": scales}
        if modelopt:
            stored |= {name: codes, f"{name}_scale_2": whole}
            stored[name.replace("weight", "input_scale")] = torch.tensor(0.01)
        else:
            stored |= {f"{name}_packed": codes, f"{name}_global_scale": 1 / whole.reshape(1)}
            stored[name.replace("weight", "input_global_scale")] = torch.tensor([100.0])
        unpacked = unpack_fp4_from_uint8(codes, rows, cols, dtype=torch.float32)
        return stored, unpacked * (scales.float() * whole).repeat_interleave(16, 1)

    return scheme


def int8_rows(name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    scales = values.abs().amax(-1, keepdim=True) / 127.5
    codes = (values.float() / scales).round().clamp(-128, 127).to(torch.int8)
    return {name: codes, f"{name}_scale": scales}, codes * scales.float()


def int_weights(symmetric: bool, bits: int = 4) -> dict[str, Any]:
    return {
        "num_bits": bits,
        "type": "int",
        "strategy": "group",
        "group_size": 32,
        "symmetric": symmetric,
    }


def integers(symmetric: bool, bits: int = 4) -> Scheme:
    config = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(**int_weights(symmetric, bits))
    )

    def scheme(name: str, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        if "shared" in name:
            return {name: values}, values
        scales = values.unflatten(1, (-1, 32)).abs().amax(-1) / (2 ** (bits - 1) - 0.5)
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
    matrices: str = r"(_proj|\.w[123])(\.weight)?$"
    arrange: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    """Gives the tensors the publisher's names."""

    def apply(self, case: Path, full: Path) -> None:
        """Quantises the experts in `case`, and puts their dequantised values in `full`."""
        stored, model = {}, load_file(full / "model.safetensors")
        for name, values in load_file(case / "model.safetensors").items():
            if re.search(self.matrices, name):
                tensors, model[name] = self.scheme(name, values)
                stored |= {key: tensor.contiguous() for key, tensor in tensors.items()}
            else:
                stored[name] = values
        save_file(self.arrange(stored), case / "model.safetensors")
        save_file({key: t.clone() for key, t in model.items()}, full / "model.safetensors")
        config = json.loads((case / "config.json").read_text())
        write_json(case / "config.json", config | {"quantization_config": self.config})


FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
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
        "deepseek_v3", integers(True), compressed_config("pack-quantized", int_weights(True))
    ),
    "int4_asymmetric": Quantized(
        "qwen3_moe", integers(False), compressed_config("pack-quantized", int_weights(False))
    ),
    "int8_asymmetric": Quantized(
        "qwen3_moe", integers(False, 8), compressed_config("pack-quantized", int_weights(False, 8))
    ),
    "int8_rows": Quantized(
        "qwen3_moe", int8_rows, compressed_config("int-quantized", FP8_ROWS | {"type": "int"})
    ),
    "nvfp4_modelopt": Quantized(
        "qwen3_moe", nvfp4(True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    ),
    "nvfp4": Quantized("qwen3_moe", nvfp4(False), compressed_config("nvfp4-pack-quantized", NVFP4)),
    "awq": Quantized("qwen3_moe", awq_gptq.awq, awq_gptq.AWQ),
    **{
        label: Quantized("qwen3_moe", awq_gptq.gptq(config), config)
        for label, config in awq_gptq.GPTQ.items()
    },
    **{
        label: Quantized(
            recipe.family,
            recipe.scheme,
            recipe.config,
            {"clamp": 6.3} if recipe.family == "gpt_oss" else {},
            recipe.matrices,
            mlx_modes.arrange,
        )
        for label, recipe in mlx_modes.RECIPES.items()
    },
}
