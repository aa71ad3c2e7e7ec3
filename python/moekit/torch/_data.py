"""Token ids to measure a model on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Tokens(NamedTuple):
    input_ids: Tensor  # [B, S]
    attention_mask: Tensor


def _tokens(batch: Any, model: nn.Module) -> Tokens:
    if isinstance(batch, str):
        raise TypeError("data holds text, but must hold token ids: call the tokenizer first")
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    ids = torch.as_tensor(batch["input_ids"] if isinstance(batch, Mapping) else batch)
    if ids.ndim not in (1, 2) or ids.numel() == 0 or ids.is_floating_point():
        raise ValueError(f"data has a batch of {ids.dtype} {list(ids.shape)}, not token ids [B, S]")
    embeddings = model.get_input_embeddings()
    if (wrong := ids[(ids < 0) | (ids >= embeddings.num_embeddings)]).numel():
        raise ValueError(
            f"data holds {int(wrong[0])}, but the model has {embeddings.num_embeddings} token ids"
        )
    mask = torch.ones_like(ids) if mask is None else torch.as_tensor(mask)
    if mask.shape != ids.shape:
        raise ValueError(
            f"attention_mask is {list(mask.shape)}, but input_ids is {list(ids.shape)}"
        )
    device = "cpu" if embeddings.weight.is_meta else embeddings.weight.device
    return Tokens(*(torch.atleast_2d(tensor).long().to(device) for tensor in (ids, mask)))


def batches_of(data: Any, model: nn.Module) -> list[Tokens]:
    """`data` is a batch or an iterable of them. A batch is ids, or what a tokenizer returns."""
    whole = isinstance(data, Tensor | np.ndarray) and data.ndim < 3
    if isinstance(data, list) and data:
        first = data[0][0] if isinstance(data[0], list) and data[0] else data[0]
        whole = isinstance(first, int) and (first is data[0] or len(set(map(len, data))) == 1)
    batches = [data] if whole or isinstance(data, Mapping | str) else list(data)
    if not batches:
        raise ValueError("data has no batch")
    return [_tokens(batch, model) for batch in batches]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
