"""Describes a published model's router as one of ours, by trying it on random input."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit import _core
from moekit._config import Config, to_text
from moekit._layer import MoELayer
from moekit.torch._blocks import Block
from moekit.torch._data import evaluating

_TOKENS = 64
# The last parts of the names under which a block holds the core's tensors.
_NAMES = {
    "router.selection_bias": ("e_score_correction_bias", "expert_bias"),
    "router.expert_scale": ("per_expert_scale",),
    "router.table": ("tid2eid",),
}


class Form(NamedTuple):
    """How a router's results differ from its logits, weights and ids."""

    backwards: bool
    probabilities: bool  # In place of the logits.

    def ordered(self, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return output[::-1] if self.backwards else output

    def logits(self, values: Tensor) -> Tensor:
        return values.float().clamp(min=1e-30).log() if self.probabilities else values.float()


class Sample(NamedTuple):
    """What a router returned."""

    logits: Tensor
    weights: Tensor
    ids: Tensor
    form: Form


def tensor_at(block: Block, path: str) -> Tensor:
    owner, _, name = path.rpartition(".")
    return getattr(block.module.get_submodule(owner), name)


def router_tensors(block: Block) -> dict[str, str]:
    """The paths in the block of the router's tensors, by the core's names."""
    found: dict[str, str] = {}
    for path, tensor in (*block.module.named_parameters(), *block.module.named_buffers()):
        first, last = path.partition(".")[0], path.rpartition(".")[2]
        if first == block.router_attribute and last == "weight" and tensor.ndim == 2:
            found.setdefault("router.weight", path)
        for name, spellings in _NAMES.items():
            if last in spellings:
                found.setdefault(name, path)
    return found


def sample(block: Block) -> Sample | None:
    """None for a router that does not return just its logits, weights and ids."""
    router, path = block.router, router_tensors(block).get("router.weight")
    if path is None:
        return None
    weight = tensor_at(block, path)
    device = "cpu" if weight.is_meta else weight.device
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, _TOKENS, weight.shape[1], generator=generator, device="cpu")
    if not weight.is_meta:  # Logits of about 1.5 tell the score functions apart.
        x *= 1.5 / weight.detach().float().norm(dim=1).mean().clamp(min=1e-6).cpu()
    others = list(inspect.signature(type(router).forward).parameters)[2:]
    extra = [
        torch.arange(_TOKENS, device=device) % 8
        if name == "input_ids"
        else getattr(block.module, name, None)
        for name in others
    ]
    x, output = x.to(device, weight.dtype), None
    for rows in x[0], x:  # Most take [T, H], and a few only [B, S, H].
        with suppress(TypeError, ValueError, IndexError), evaluating(router):
            output = router.forward(rows, *extra)
            break
    if not isinstance(output, tuple) or len(output) != 3:
        return None
    backwards = not output[0].is_floating_point()
    logits, weights, ids = (t.cpu().reshape(_TOKENS, -1) for t in output[:: -1 if backwards else 1])
    if ids.is_floating_point() or weights.shape != ids.shape:
        return None
    sums = logits.float().sum(1)
    form = Form(backwards, bool((logits >= 0).all() and ((sums - 1).abs() < 0.02).all()))
    return Sample(form.logits(logits), weights.float(), ids, form)


def groups_of(block: Block) -> tuple[int, int]:
    """How many groups the experts form, and how many a token keeps."""
    settings = vars(block.module) | vars(block.router)
    count = next((settings[key] for key in ("num_group", "n_group") if key in settings), None)
    kept = settings.get("topk_group")
    if settings.get("topk_method") == "greedy" or not count:
        return 1, 1
    return count, min(kept or count, count)


def _candidates(block: Block, tensors: dict[str, Tensor]) -> Iterator[Config]:
    """The plainest first."""
    biased = {"selection_bias": "router.selection_bias" in tensors}
    kinds: list[Config] = [{"type": "node_limited"} | biased]
    if (groups := groups_of(block))[0] > groups[1]:
        limit = {"node_groups": groups[0], "max_nodes_per_token": groups[1]}
        kinds = [kinds[0] | limit | {"group_score": score} for score in ("top2", "max")]
    if "router.selection_bias" in tensors:
        kinds.append({"type": "biased_logits"} | biased)
    if "router.table" in tensors:
        kinds = [{"type": "hash", "vocab_size": len(tensors["router.table"])}]
    scores = ("softmax", "sigmoid", "sqrt_softplus")
    for kind, score, normalize in itertools.product(kinds, scores, (True, False)):
        yield kind | {"score": score, "normalize": normalize}
    if (jitter := vars(block.router).get("router_jitter_noise")) is not None:
        yield {"type": "sparse_mixer", "jitter": jitter}


def router_config(router: Config, d_model: int, choices: int, seed: int = 1) -> str:
    """Of a layer for `Layer.create_router`."""
    experts = {"count": choices, "hidden": 1}
    return to_text({"d_model": d_model, "router": router, "experts": experts, "seed": seed})


def _dense(ids: Tensor, weights: Tensor, choices: int) -> Tensor:
    return torch.zeros(len(ids), choices, device="cpu").scatter_add_(1, ids.long(), weights)


def describe(block: Block, seen: Sample) -> Config | None:
    """The `router` of a config that routes as the block does, or None."""
    paths = router_tensors(block)
    tensors = {name: tensor_at(block, path) for name, path in paths.items() if name in _NAMES}
    if any(tensor.is_meta for tensor in tensors.values()):
        return None
    choices, top_k = seen.logits.shape[1], seen.ids.shape[1]
    common = {"top_k": top_k} | ({"expert_scale": True} if "router.expert_scale" in paths else {})
    settings = (vars(block.module) | vars(block.router)).items()
    scales = [1, 1 / top_k, *(v for k, v in settings if "scal" in k and isinstance(v, int | float))]
    expected = _dense(seen.ids, seen.weights, choices)
    # In bf16 the model's scores have ties that ours do not, so some tokens may differ.
    best, least = None, 0.1
    for candidate in _candidates(block, tensors):
        try:
            core = _core.Layer.create_router(router_config(candidate | common, 1, choices), [])
        except ValueError:
            continue
        layer = MoELayer.__new__(MoELayer)._adopt(core)
        for name in tensors.keys() & layer.shapes.keys():
            values = tensors[name].detach().float().cpu()
            layer.set_parameter(name, values.reshape(layer.shapes[name]))
        routing = layer.route(logits=seen.logits, token_ids=np.arange(_TOKENS) % 8)
        found = _dense(torch.from_numpy(routing.ids), torch.from_numpy(routing.weights), choices)
        for scale in scales:
            errors = (scale * found - expected).abs().sum(1) / expected.abs().sum(1)
            if errors.median() < 0.02 and errors.mean() < least - 1e-5:
                best, least = candidate | common | {"scale": scale}, float(errors.mean())
    return best
