"""The routed experts alone, as an `nn.Module`, for a router that is written in PyTorch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moekit._config import PathLike
from moekit._layer import MoELayer
from moekit.torch import _ops
from moekit.torch._base import LayerModule, Stored, autocast, open_source
from moekit.torch._engine import Batch
from moekit.torch._slot import readable

_UNUSED_ROUTER = {"top_k": 1}


class Experts(LayerModule):
    """The routed experts of a config or an MoELayer, which run on the caller's ids and weights.

    A config needs no `router`. The parameters have the names that they have in an MoE.
    """

    def __init__(
        self, config: Mapping[str, Any] | PathLike | MoELayer | Stored, *, frozen: bool = False
    ) -> None:
        super().__init__()
        if isinstance(config, Mapping):
            config = {**config, "router": _UNUSED_ROUTER}
        source, settings = open_source(config, frozen)
        if settings.pop("shared_experts", {}).get("count") and isinstance(config, Mapping):
            raise ValueError("Experts has no shared_experts: add a module of your own beside it")
        self._adopt(source, settings | {"router": _UNUSED_ROUTER}, "experts.", frozen)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The sum of weight * expert(x), for `x` of [..., d_model] and the others of [..., K].

        A slot whose id is not that of an expert, such as -1, is skipped. Gradients reach `x`,
        `weights` and the parameters.
        """
        if ids.is_floating_point() or ids.is_complex():
            raise TypeError(f"ids holds {ids.dtype}, not integers")
        if ids.ndim == 0 or ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"ids is {list(ids.shape)} and weights is {list(weights.shape)}, but for x of "
                f"{list(x.shape)} both must be {list(x.shape[:-1])} with an axis of K added"
            )
        if not ids.device == weights.device == x.device:
            raise ValueError(f"ids and weights must be on {x.device}, like x")
        x = autocast(x)
        rows = (-1, ids.shape[-1])
        batch = Batch(readable(x), readable(weights).reshape(rows), ids.reshape(rows))
        return _ops.run(*self._admit(batch))[0].to(x.dtype)

    def extra_repr(self) -> str:
        config = self._handle.engine.config
        experts = config["experts"]
        return (
            f"d_model={config['d_model']}, experts={experts['count']}, hidden={experts['hidden']}"
        )
