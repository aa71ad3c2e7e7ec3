"""Recognises the nonlinearity of transformers' experts by its values.

Families override `_apply_gate` with limits, slopes and offsets, and so can users. Names and
attributes only suggest candidates: one is accepted if the core computes the same function with it.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from moekit._config import Config
from moekit._layer import MoELayer

_FUNCTIONS = ("silu", "gelu_tanh", "relu", "relu2", "identity")
_SAMPLES = 4096


def _candidates(experts: nn.Module) -> Iterator[Config]:
    def numbers(word: str) -> list[float]:
        found = (value for name, value in vars(experts).items() if word in name)
        return [float(v) for v in found if isinstance(v, int | float) and 0 < v < np.inf]

    functions: list[Config] = [{"activation": name} for name in _FUNCTIONS]
    functions += [{"activation": "silu", "silu_slope": slope} for slope in numbers("alpha")]
    if not experts.has_gate:
        yield from ({"type": "mlp"} | function for function in functions)
        return
    limits: list[Config] = [{}]
    for limit, place in itertools.product(numbers("limit"), ("gate_limit", "activated_limit")):
        limits.append({place: limit, "up_limit": limit})
    for function, clamps, offset in itertools.product(functions, limits, (0, 1)):
        yield {"type": "swiglu", "up_offset": offset} | function | clamps


def _core_values(options: Config, pairs: np.ndarray) -> np.ndarray:
    """The nonlinearity of each (gate, up), from an expert whose matrices change nothing."""
    layer = MoELayer(
        {
            "d_model": 2,
            "router": {"top_k": 1},
            "experts": {"count": 1, "hidden": 1} | options,
            "backend": {"threads": 1},
        }
    )
    for name, shape in layer.shapes.items():
        layer.set_parameter(name, np.eye(*shape[-2:]).reshape(shape))
    return layer(pairs)[:, 0]


def recognise(experts: nn.Module, hidden: int) -> Config | None:
    """The part of the config's `experts` section that gives the same function, if any does."""
    random = np.random.default_rng(0)
    shape = (_SAMPLES // hidden + 1, hidden, 2)
    # Sizes from 0.01 to 10,000, which is past any limit.
    pairs = (random.choice([-1, 1], shape) * 10 ** random.uniform(-2, 4, shape)).astype(np.float32)
    inputs = torch.tensor(pairs, device="cpu")
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if experts.has_gate:
            stock = experts._apply_gate(
                (inputs.mT if experts.is_concatenated else inputs).flatten(1)
            )
        else:
            stock = experts.act_fn(inputs[..., 0])
    pairs, expected = pairs.reshape(-1, 2), stock.float().flatten().numpy()
    if len(expected) != len(pairs):
        return None
    # Tight enough to tell GELU from its tanh approximation.
    tolerance = 1e-5 * (np.abs(expected) + (1 + np.abs(pairs[:, 1]) if experts.has_gate else 1))
    for options in _candidates(experts):
        if (np.abs(_core_values(options, pairs) - expected) <= tolerance).all():
            return options
    return None
