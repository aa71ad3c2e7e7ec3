"""The layer on NumPy arrays, or any others that speak DLPack."""

import json
import math
import operator
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moekit import _core
from moekit._config import (
    Config,
    PathLike,
    existing,
    find_model,
    read_config,
    to_text,
)

_DLPACK_CUDA = 2


class Routing(NamedTuple):
    """Each token's experts by falling weight, [..., K]. Short rows are padded with -1 and 0."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    dropped: int  # Assignments that found no room under the router's capacity.


class StepReport(NamedTuple):
    load_ratio: float  # The largest load over the mean load, since the last step.
    gradient_norm: float | None  # Before clipping; None without clipping.


def shaped_routing(table: tuple[Any, Any, int], tokens: tuple[int, ...]) -> Routing:
    ids, weights, dropped = table
    shape = (*tokens, ids.shape[-1])
    return Routing(ids.reshape(shape), weights.reshape(shape), dropped)


def check_per_token(name: str, shape: tuple[int, ...], x_shape: tuple[int, ...]) -> None:
    if shape not in (x_shape[:-1], (math.prod(x_shape[:-1]),)):
        raise ValueError(f"{name} is {list(shape)}, but must be {list(x_shape[:-1])}")


def _floats(name: str, values: Any) -> Any:
    """An array of f32 or bf16, which is `values` itself if possible."""
    if not isinstance(values, np.ndarray):
        if hasattr(values, "__dlpack_device__") and values.__dlpack_device__()[0] == _DLPACK_CUDA:
            raise TypeError(
                f"{name} is on a GPU, but MoELayer takes arrays in main memory: "
                "use moekit.torch.MoE"
            )
        if getattr(values, "requires_grad", False):
            raise TypeError(f"{name} requires a gradient: detach it, or use moekit.torch.MoE")
        if str(getattr(values, "dtype", "")).endswith("bfloat16"):  # NumPy has no such type.
            return values
        values = np.asarray(values)
    if values.dtype == np.float32 and values.flags.aligned:
        return values
    if not np.can_cast(values.dtype, np.float32, "same_kind"):
        raise TypeError(f"{name} holds {values.dtype}, but must hold real numbers")
    return values.astype(np.float32)


def _mask(mask: ArrayLike | None, x: Any) -> NDArray[np.uint8] | None:
    if mask is None:
        return None
    mask = np.asarray(mask)
    check_per_token("mask", mask.shape, tuple(x.shape))
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("mask must hold only 1 for a token and 0 for padding")
    if mask.dtype.kind == "f" and mask.size and not mask.any():
        raise ValueError(
            "mask holds floats that are all 0, as an additive mask may: "
            "give 1 for a token, or use booleans"
        )
    return mask.astype(np.uint8).ravel()


def _token_ids(token_ids: ArrayLike | None, x: Any) -> NDArray[np.int32] | None:
    if token_ids is None:
        return None
    token_ids = np.asarray(token_ids)
    check_per_token("token_ids", token_ids.shape, tuple(x.shape))
    narrow = token_ids.astype(np.int32)
    if (narrow != token_ids).any():
        raise ValueError("token_ids must be integers that fit in 32 bits")
    return narrow.ravel()


def _top_k(top_k: int | None) -> int:
    if top_k is not None and operator.index(top_k) < 1:
        raise ValueError(f"top_k is {top_k}, but must be at least 1")
    return top_k or 0


class MoELayer:
    """A Mixture-of-Experts layer, with its own optimizer. Any number of threads may call it."""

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
            return vars(self) | {"_core": (self._core.config(), path.read_bytes())}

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
        training: bool = False,
        out: Any = None,
    ) -> NDArray[np.float32]:
        """The output for `x`, [..., d_model]: a new array, or `out` (f32 or bf16).

        With `training`, the pass is counted, and kept for `backward`.
        """
        rows = _floats("x", x)
        if out is None:
            out = np.empty(rows.shape, np.float32)
        elif getattr(out, "shape", None) != rows.shape:
            raise ValueError(f"out must be an array of shape {list(rows.shape)}")
        if training:
            self._prepare_training()
        self._core.forward(
            rows, out, _mask(mask, rows), _token_ids(token_ids, rows), _top_k(top_k), training
        )
        return out

    __call__ = forward

    def route(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        top_k: int | None = None,
    ) -> Routing:
        """The routing that inference would use, without running the experts."""
        rows = _floats("x", x)
        table = self._core.route(
            rows, _mask(mask, rows), _token_ids(token_ids, rows), _top_k(top_k), ([], 0, None)
        )
        return shaped_routing(table, tuple(rows.shape[:-1]))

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
        rows = _floats("grad_output", grad_output)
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
        self._core.write(name, _floats(name, values), 0)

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
        """Of the last training pass, [T, K]."""
        return Routing(*self._core.last_routing())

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
