"""The layer on NumPy arrays, or any others that speak DLPack."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moekit import _core
from moekit._arrays import checked_top_k, floats, narrow_ids, router_extras, token_mask
from moekit._config import (
    Config,
    PathLike,
    existing,
    find_model,
    read_config,
    to_text,
)


class Routing(NamedTuple):
    """Each token's experts by falling weight, [..., K]. Short rows are padded with -1 and 0."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    dropped: int  # Assignments that found no room under the router's capacity.


class StepReport(NamedTuple):
    load_ratio: float  # The largest load over the mean load, since the last step.
    gradient_norm: float | None  # Before clipping; None without clipping.


def shaped_routing(routed: _core.Routed, tokens: tuple[int, ...]) -> Routing:
    ids, weights, dropped = routed.table()
    shape = (*tokens, ids.shape[-1])
    return Routing(ids.reshape(shape), weights.reshape(shape), dropped)


class MoELayer:
    """A Mixture-of-Experts layer, with its own optimizer. Any number of threads may call it."""

    _last: _core.Routed | None = None

    def __init__(self, config: Mapping[str, Any] | PathLike) -> None:
        """With seeded weights, from a config or the path of one."""
        self._adopt(_core.Layer.create(to_text(read_config(config)), {}))

    def _adopt(self, core: _core.Layer, configured: bool = False) -> Self:
        self._core = core
        self._configured = configured
        self._auxiliary_loss = 0.0
        return self

    def __getstate__(self) -> dict[str, Any]:
        """All that a checkpoint holds, and the backend. As in PyTorch, no gradients."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "layer")
            (self.save_checkpoint if self._configured else self.save)(path)
            return vars(self) | {"_core": (self._core.config(), path.read_bytes()), "_last": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        config, content = state["_core"]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "layer")
            path.write_bytes(content)
            if state["_configured"]:
                core = _core.Layer.load_checkpoint(path, config)
            else:
                core = _core.Layer.load(path, None, config)
        vars(self).update(state, _core=core)

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        layer: int | None = None,
        *,
        weights: str | None = None,
        threads: int = 0,
        revision: str | None = None,
    ) -> Self:
        """One layer, by default the first with experts, of a folder, a file or a Hub name.

        The weights keep their stored format unless `weights` names another.
        """
        path = find_model(model, revision, layer)
        config = json.loads(_core.Layer.stored_config(path, layer, weights))
        config["backend"]["threads"] = threads
        return cls.__new__(cls)._adopt(_core.Layer.load(path, layer, to_text(config)))

    @classmethod
    def load(cls, path: PathLike, layer: int | None = None, *, threads: int = 0) -> Self:
        """The layer that `save`, `save_checkpoint` or the `moe` command wrote."""
        return cls.from_pretrained(existing(path), layer, threads=threads)

    @classmethod
    def load_checkpoint(cls, path: PathLike, *, threads: int = 0) -> Self:
        """Resumes training exactly where `save_checkpoint` left it."""
        config = json.loads(_core.Layer.stored_config(existing(path), None, None))
        config["backend"]["threads"] = threads
        core = _core.Layer.load_checkpoint(existing(path), to_text(config))
        return cls.__new__(cls)._adopt(core, configured=True)

    def save(self, path: PathLike) -> None:
        """Writes the config and the weights. The file appears whole or not at all.

        A file that holds more, such as a checkpoint or other layers, is not replaced.
        """
        self._core.save(os.path.expanduser(path))

    def save_checkpoint(self, path: PathLike) -> None:
        """Also writes the optimizer's state, the training options and the statistics."""
        self._prepare_training()
        self._core.save_checkpoint(os.path.expanduser(path))

    def forward(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        top_k: int | None = None,
        replay: ArrayLike | None = None,
        sequence_offsets: ArrayLike | None = None,
        state: NDArray[np.float32] | None = None,
        resident: ArrayLike | None = None,
        training: bool = False,
        out: Any = None,
    ) -> NDArray[np.float32]:
        """The output for `x`, [..., d_model]: a new array, or `out` (f32 or bf16).

        With `training`, the pass is counted, and kept for `backward`. The other arguments are
        those of `route`.
        """
        rows = floats("x", x)
        if out is None:
            out = np.empty(rows.shape, np.float32)
        elif getattr(out, "shape", None) != rows.shape:
            raise ValueError(f"out must be an array of shape {list(rows.shape)}")
        if training:
            self._prepare_training()
        per_token = token_mask(mask, rows), narrow_ids(token_ids, rows)
        extras = router_extras(tuple(rows.shape), replay, sequence_offsets, state, state, resident)
        self._last = self._core.forward(
            rows, out, *per_token, checked_top_k(top_k), training, extras
        )
        return out

    __call__ = forward

    def route(
        self,
        x: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        top_k: int | None = None,
        replay: ArrayLike | None = None,
        sequence_offsets: ArrayLike | None = None,
        state: NDArray[np.float32] | None = None,
        resident: ArrayLike | None = None,
    ) -> Routing:
        """The routing that inference would use for `x`, or for bare `logits`, [..., E].

        `replay` has the ids to take instead of choosing, [..., K]. `sequence_offsets` says where
        each sequence starts, and then the number of tokens. `state`, from `new_state`, is read and
        updated. `resident`, [E], tells a router that asks which experts are in memory.
        """
        if (x is None) == (logits is None):
            raise TypeError("route takes either x or logits")
        rows = floats("x", x) if logits is None else floats("logits", logits)
        if logits is not None and not isinstance(rows, np.ndarray):  # PyTorch's bfloat16.
            rows = rows.float()
        inputs: tuple[Any, Any] = (rows, None) if logits is None else (None, rows)
        per_token = token_mask(mask, rows), narrow_ids(token_ids, rows)
        extras = router_extras(tuple(rows.shape), replay, sequence_offsets, state, state, resident)
        routed = self._core.route(([], 0, None), *inputs, *per_token, checked_top_k(top_k), extras)
        return shaped_routing(routed, tuple(rows.shape[:-1]))

    def new_state(self, sequences: int = 1) -> NDArray[np.float32]:
        """The router's state at the start of that many sequences, with a row for each."""
        return np.zeros((sequences, self._core.router_traits()["state_size"]), np.float32)

    def configure_training(self, *, frozen: Iterable[str] | None = None, **options: float) -> None:
        """Changes the given options, and leaves the others.

        `frozen` names parameters, or prefixes such as "experts". Changing it zeroes the
        gradients. The options are learning_rate, beta1, beta2, epsilon, weight_decay,
        max_gradient_norm, balance_loss, sequence_balance_loss and z_loss.
        """
        names: list[str] | None
        if frozen is None:
            names = None if self._configured else []
        else:
            names = [frozen] if isinstance(frozen, str) else list(frozen)
        self._core.configure(names, options)
        self._configured = True

    def _prepare_training(self) -> None:
        if not self._configured:
            self.configure_training()

    def backward(self, grad_output: ArrayLike) -> NDArray[np.float32]:
        """Adds the last training pass to the gradients, and returns the input's gradient."""
        rows = floats("grad_output", grad_output)
        grad_input = np.empty(rows.shape, np.float32)
        self._auxiliary_loss = self._core.backward(rows, grad_input)
        return grad_input

    def step(self, **options: float) -> StepReport:
        """Takes an AdamW step, zeroes the gradients and updates the router's bias.

        `options`, as for `configure_training` but for the losses, hold for this step alone.
        """
        self._prepare_training()
        return StepReport(*self._core.step(options))

    def zero_gradients(self) -> None:
        self._core.zero_gradients()

    def gradient(self, name: str) -> NDArray[np.float32]:
        """A copy of a parameter's gradient so far."""
        self._prepare_training()
        return self._core.gradient(name)

    def get_parameter(self, name: str) -> NDArray[np.float32]:
        """A copy of a parameter or a buffer, as the values that its format stands for."""
        return self._core.read(name, False)

    def set_parameter(self, name: str, values: ArrayLike) -> None:
        """Replaces a parameter or a buffer, rounding to its format."""
        self._core.write(name, floats(name, values), 0)

    def reset_statistics(self, *, window: bool = True, lifetime: bool = True) -> None:
        self._core.reset_statistics(window, lifetime)

    @property
    def config(self) -> Config:
        return json.loads(self._core.config())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every parameter and buffer, by name."""
        return {name: tuple(shape) for name, (shape, *_) in self._core.specs().items()}

    @property
    def total_parameters(self) -> int:
        return self._core.summary()[0]

    @property
    def active_parameters(self) -> int:
        """Those that one token uses."""
        return self._core.summary()[1]

    @property
    def nbytes(self) -> int:
        return self._core.summary()[2]

    @property
    def last_routing(self) -> Routing:
        """Of the latest `forward`, [T, K]."""
        if self._last is None:
            shape = (0, self.config["router"]["top_k"])
            return Routing(np.empty(shape, np.int32), np.empty(shape, np.float32), 0)
        return Routing(*self._last.table())

    @property
    def auxiliary_loss(self) -> float:
        """Of the last backward pass, weights included."""
        return self._auxiliary_loss

    @property
    def window_load(self) -> _core.Load:
        """Of the training passes since the last step."""
        return self._core.counted(False)

    @property
    def lifetime_load(self) -> _core.Load:
        """Of all training passes."""
        return self._core.counted(True)


def route_logits(logits: ArrayLike, router: Mapping[str, Any], **arguments: Any) -> Routing:
    """The experts and weights for bare `logits`, [..., E].

    `router` is that section of a config, such as {"top_k": 2}. The other arguments are those of
    `MoELayer.route`.
    """
    rows = floats("logits", logits)
    if rows.ndim == 0:
        raise ValueError("logits must be [..., E]")
    experts = {"count": rows.shape[-1], "hidden": 1}
    config = {"d_model": 1, "router": dict(router), "experts": experts}
    core = _core.Layer.create_router(to_text(config), [])
    return MoELayer.__new__(MoELayer)._adopt(core).route(logits=rows, **arguments)
