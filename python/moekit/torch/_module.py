"""The whole layer, router included, as an `nn.Module`."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from moekit import _core
from moekit._config import Config, PathLike, read_config
from moekit._layer import MoELayer, Routing, check_per_token, shaped_routing
from moekit.torch import _ops
from moekit.torch._engine import Engine, Slot, format_of, readable


class _Group(nn.Module):
    """The tensors whose names share a prefix. Buffers stay f32: bf16 would lose a bias's steps."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, buffer in buffers.items():
            if self._buffers[name].dtype != torch.float32:
                self._buffers[name] = buffer.to(self._buffers[name].device, torch.float32)
        return self


def _per_token(
    x: Tensor, mask: Tensor | None, token_ids: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if mask is not None:
        check_per_token("mask", tuple(mask.shape), tuple(x.shape))
        if mask.is_floating_point():  # It may be an additive one, in which 0 marks a token.
            raise TypeError(f"mask holds {mask.dtype}, but must hold booleans or integers")
        mask = (mask != 0).to(torch.uint8).contiguous()
    if token_ids is not None:
        check_per_token("token_ids", tuple(token_ids.shape), tuple(x.shape))
        if token_ids.is_floating_point():
            raise TypeError(f"token_ids holds {token_ids.dtype}, but must hold integers")
        token_ids = token_ids.to(torch.int32).contiguous()
    return mask, token_ids


class MoE(nn.Module):
    """A Mixture-of-Experts layer with ordinary parameters, from a config or an MoELayer.

    A config's initial weights follow `torch.manual_seed`. The other arguments weigh the
    auxiliary losses. Call `update_router` after each optimizer step.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | PathLike | MoELayer,
        *,
        balance_loss: float = 0.0,
        sequence_balance_loss: float = 0.0,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__()
        if isinstance(config, MoELayer):
            source, settings = config, config.config
        else:
            given = read_config(config)
            source = MoELayer(given | {"seed": int(torch.randint(2**31, (), device="cpu"))})
            settings = source.config | {"seed": given.get("seed", 1)}
        specs = source._core.specs()
        self._paths = [name.split(".") for name in specs]
        for name, (_, trainable) in specs.items():
            self._add(name, torch.from_numpy(source.get_parameter(name)).clone(), trainable)
        self._engine = Engine(settings, [Slot(name) for name in specs], source._core.choices())
        self._weights: str = settings["experts"]["weights"]
        self._first_expert = [name.startswith("experts.") for name in specs].index(True)
        self._losses = [float(balance_loss), float(sequence_balance_loss), float(z_loss)]

    def _add(self, name: str, values: Tensor, trainable: bool) -> None:
        *prefixes, leaf = name.split(".")
        group: nn.Module = self
        for prefix in prefixes:
            if prefix not in group._modules:
                group.add_module(prefix, _Group())
            group = group.get_submodule(prefix)
        if trainable:
            group.register_parameter(leaf, nn.Parameter(values))
        else:
            group.register_buffer(leaf, values)

    def _tensors(self) -> list[Tensor]:
        tensors = []
        for path in self._paths:
            found: Any = self
            for name in path:
                found = getattr(found, name)
            tensors.append(found)
        return tensors

    def _format(self, tensors: list[Tensor], autocast: bool) -> str:
        if self._weights != "f32":
            return self._weights
        return "bf16" if autocast else format_of(tensors[self._first_expert])

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        token_ids: Tensor | None = None,
        *,
        return_auxiliary_loss: bool = False,
    ) -> Any:
        """The output for `x`, [..., d_model], or a pair of that and the auxiliary loss.

        `mask` is 0 for padding. Some routers need `token_ids`.
        """
        if self.training and any(self._losses) and not return_auxiliary_loss:
            raise ValueError(
                "this layer has auxiliary losses: call it with return_auxiliary_loss=True, "
                "and add the second result to your loss"
            )
        x, autocast = _autocast(x)
        mask, token_ids = _per_token(x, mask, token_ids)
        tensors = self._tensors()
        y, loss = _ops.run(
            self._engine,
            self._format(tensors, autocast),
            tensors,
            readable(x),
            mask=mask,
            token_ids=token_ids,
            # From PyTorch's generator, which checkpointing rewinds for the recomputation.
            seed=torch.randint(2**62, (), device="cpu") if self.training else None,
            losses=self._losses if return_auxiliary_loss else [0.0, 0.0, 0.0],
        )
        if y.dtype != x.dtype:
            y = y.to(x.dtype)
        return (y, torch.as_tensor(loss)) if return_auxiliary_loss else y

    def route(
        self, x: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Routing:
        """The routing that evaluation would use, as NumPy arrays."""
        x, autocast = _autocast(x)
        arrays = [_ops.export(t) for t in (readable(x), *_per_token(x, mask, token_ids))]
        tensors = self._tensors()
        layer = self._engine.layer(tensors, self._format(tensors, autocast))
        table = layer.route(arrays[0], arrays[1], arrays[2], 0, torch.get_num_threads())
        return shaped_routing(table, tuple(x.shape[:-1]))

    def update_router(self) -> float:
        """Updates the router's bias from the load since the last call, and returns the largest
        load over the mean load."""
        if not self._engine.is_packed:
            tensors = self._tensors()
            self._engine.pack(tensors, self._format(tensors, autocast=False))
        return self._engine.update_router(dict(self.named_buffers()))

    def to_layer(self) -> MoELayer:
        """A copy that needs no PyTorch, and can be saved for C++ and the `moe` command."""
        tensors = self._tensors()
        core = self._engine.create(tensors, self._format(tensors, autocast=False))
        return MoELayer.__new__(MoELayer)._adopt(core)

    @property
    def config(self) -> Config:
        return read_config(self._engine.config)

    @property
    def window_load(self) -> _core.Load:
        """Of the training passes since the last `update_router`."""
        return self._engine.statistics.window

    @property
    def lifetime_load(self) -> _core.Load:
        """Of all training passes."""
        return self._engine.statistics.lifetime

    def extra_repr(self) -> str:
        config = self._engine.config
        router, experts = config["router"], config["experts"]
        return (
            f"d_model={config['d_model']}, router={router['type']}, top_k={router['top_k']}, "
            f"experts={experts['count']}, hidden={experts['hidden']}"
        )


def _autocast(x: Tensor) -> tuple[Tensor, bool]:
    """`x` in the type of the enclosing autocast, and whether that is bf16."""
    if not torch.is_autocast_enabled("cpu"):
        return x, False
    x = readable(x).to(torch.get_autocast_dtype("cpu"))
    return x, x.dtype == torch.bfloat16


def update_routers(model: nn.Module) -> dict[str, float]:
    """Calls `update_router` on each MoE in `model`, and returns the results by name."""
    return {name: m.update_router() for name, m in model.named_modules() if isinstance(m, MoE)}
