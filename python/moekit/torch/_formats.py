"""Which format each matrix of each layer's experts gets."""

import re
from collections.abc import Iterable, Mapping

from moekit import _core
from moekit._config import Formats, WeightsChoice

SCALE_GROUP = 128  # The core's default.


def check_format(name: object, argument: str) -> None:
    """Refuses all but a format that weights can be rounded to."""
    if not isinstance(name, str):
        raise TypeError(f'{argument} must name a format such as "int8", but has {name!r}')
    if not _core.can_round_to(name):
        raise ValueError(
            f'{argument}: nothing can be rounded to "{name}", a format of stored weights'
        )


def layer_of(module_name: str) -> str:
    return re.findall(r"(?<![^.])\d+(?![^.])", f"0.{module_name}")[-1]


def _keys(module_name: str, matrix: str) -> list[str]:
    """The most particular first."""
    layer = layer_of(module_name)
    return [f"{layer}.{matrix}", layer, matrix, "*"]


def check_keys(weights: WeightsChoice, matrices: Mapping[str, Iterable[str]]) -> None:
    """`matrices` are those of each module of experts, by its name."""
    known = {key for name, own in matrices.items() for matrix in own for key in _keys(name, matrix)}
    for key in map(str, weights) if isinstance(weights, Mapping) else ():
        if key not in known:
            name, (matrix, *_) = next(iter(matrices.items()))
            raise ValueError(
                f"weights has the key {key!r}, which is no matrix or MoE layer of this model: "
                f"keys are like {', '.join(map(repr, _keys(name, matrix)))}"
            )


def choose(
    weights: WeightsChoice, module_name: str, held: Mapping[str, str], group: int = SCALE_GROUP
) -> Formats:
    """`held` is the format that each matrix has now, down first, and `group` its scale group."""
    rules = (
        {str(k): v for k, v in weights.items()} if isinstance(weights, Mapping) else {"*": weights}
    )
    chosen = []
    for matrix, now in held.items():
        name = next((rules[key] for key in _keys(module_name, matrix) if key in rules), None)
        if name not in (None, now):
            check_format(name, "weights")
        chosen.append(name or now)
    down, first = chosen
    if down == first and group == SCALE_GROUP:
        return first
    return {"weights": first, "scale_group": group} | (
        {} if down == first else {"down_weights": down}
    )
