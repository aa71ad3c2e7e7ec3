"""Functions of a model's routing. Each imports PyTorch when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from moekit._config import PathLike
    from moekit.torch._compare import Comparison, Router
    from moekit.torch._trace import RoutingTrace


def record_routing(model: object) -> RoutingTrace:
    """Records each token's experts and weights, until the result is closed.

    with moekit.record_routing(model) as trace:
        model(input_ids)
    ids, weights, _ = trace["model.layers.0.mlp.experts"]
    """
    from moekit.torch._trace import RoutingTrace

    return RoutingTrace(model)


def compare(
    model: object,
    routers: Mapping[str, Router] | Iterable[Router],
    data: Any,
    *,
    report: PathLike | None = None,
    decode: bool = False,
) -> Comparison:
    """Measures a causal language model as it is, and with each of `routers`. It is left unchanged.

    A router is what `accelerate` takes, or the name of a type; a dict of them names each. `data`
    is token ids, [B, S], or an iterable of batches. `report` is an HTML page to write. With
    `decode`, the model gets a token at a time, as when it generates.
    """
    from moekit.torch import _compare

    return _compare.compare(model, routers, data, report, decode)


def prune[Model](model: Model, keep: int, data: Any, *, by: str = "saliency") -> Model:
    """Keeps that many experts in each layer of a transformers model, and returns the model.

    It drops those with the least saliency on `data`: gate weight times the norm of the output, as a
    share of the norm of each token's sum, squared and summed over the tokens.
    With `by="load"`, it drops those with the fewest tokens. `data` is as for `compare`.
    """
    from moekit.torch import _prune

    _prune.prune(model, keep, data, by)
    return model
