"""Random matrices in the layouts of AWQ and GPTQ, as schemes of quantized.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

GROUP = 32
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": False}
GPTQ: dict[str, dict[str, Any]] = {
    "gptq": _GPTQ,
    "gptq_v2_int8": _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
    "gptq_desc_act": _GPTQ | {"desc_act": True},
}


def draw(like: Tensor, bits: int, groups: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, zero points and scales, with a row for each output, and the values they stand for."""
    grid = (len(like), like.shape[1] // GROUP)
    codes, zeros = torch.randint(2**bits, like.shape), torch.randint(2**bits, grid)
    scales = ((1 + torch.rand(grid)) * like.float().std() * 1.5 / 2**bits).half()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales.float()[:, groups]


def pack(codes: Tensor, bits: int, order: list[int] | None = None) -> Tensor:
    """Along each row. `order` names the code in each field of a word, from the lowest."""
    fields = codes.unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def named(weight: str, **tensors: Tensor) -> dict[str, Tensor]:
    return {weight.removesuffix("weight") + leaf: tensor for leaf, tensor in tensors.items()}


def awq(name: str, like: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    codes, zeros, scales, values = draw(like, 4, torch.arange(like.shape[1]) // GROUP)
    qweight, qzeros = (pack(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return named(name, qweight=qweight, qzeros=qzeros, scales=scales.T), values


def gptq(config: dict[str, Any]) -> Callable[[str, Tensor], tuple[dict[str, Tensor], Tensor]]:
    bits = config["bits"]

    def scheme(name: str, like: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        groups = (torch.randperm if config["desc_act"] else torch.arange)(like.shape[1]) // GROUP
        codes, zeros, scales, values = draw(like, bits, groups)
        if config.get("checkpoint_format") != "gptq_v2":
            zeros = (zeros - 1) % 2**bits
        qweight, qzeros = pack(codes, bits).T, pack(zeros.T, bits)
        stored = named(name, qweight=qweight, qzeros=qzeros, scales=scales.T, g_idx=groups.int())
        return stored, values

    return scheme
