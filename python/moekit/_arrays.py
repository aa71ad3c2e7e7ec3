"""Checks a caller's arrays, and converts them to what the core reads."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_DLPACK_CUDA = 2


def check_per_token(name: str, shape: tuple[int, ...], x_shape: tuple[int, ...]) -> None:
    if shape not in (x_shape[:-1], (math.prod(x_shape[:-1]),)):
        raise ValueError(f"{name} is {list(shape)}, but must be {list(x_shape[:-1])}")


def floats(name: str, values: Any) -> Any:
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


def token_mask(mask: ArrayLike | None, x: Any) -> NDArray[np.uint8] | None:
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


def _integers(name: str, values: NDArray[Any], dtype: type[np.integer]) -> NDArray[Any]:
    narrow = values.astype(dtype, order="C")
    if (narrow != values).any():
        raise ValueError(f"{name} must be integers that fit in {8 * narrow.itemsize} bits")
    return narrow


def narrow_ids(token_ids: ArrayLike | None, x: Any) -> NDArray[np.int32] | None:
    if token_ids is None:
        return None
    token_ids = np.asarray(token_ids)
    check_per_token("token_ids", token_ids.shape, tuple(x.shape))
    return _integers("token_ids", token_ids, np.int32).ravel()


def checked_top_k(top_k: int | None) -> int:
    if top_k is not None and operator.index(top_k) < 1:
        raise ValueError(f"top_k is {top_k}, but must be at least 1")
    return top_k or 0


def router_extras(
    x_shape: tuple[int, ...],
    replay: ArrayLike | None = None,
    sequence_offsets: ArrayLike | None = None,
    state: Any = None,
    next_state: Any = None,
    resident: ArrayLike | None = None,
) -> tuple[Any, ...]:
    """The core's `Extras`."""
    if replay is not None:
        replay = _integers("replay", np.asarray(replay), np.int32)
        if replay.ndim < 2 or replay.shape[-1] == 0:
            raise ValueError(f"replay is {list(replay.shape)}, but must be [..., K]")
        check_per_token("replay, without its last axis,", replay.shape[:-1], x_shape)
        replay = replay.reshape(-1, replay.shape[-1])
    if sequence_offsets is not None:
        sequence_offsets = _integers("sequence_offsets", np.asarray(sequence_offsets), np.int64)
        if sequence_offsets.ndim != 1:
            raise ValueError(f"sequence_offsets is {list(sequence_offsets.shape)}, not a list")
    for values in (state, next_state):
        if values is not None and not (
            isinstance(values, np.ndarray) and values.dtype == np.float32 and values.flags.carray
        ):
            raise TypeError("state must be a contiguous float32 array, as new_state returns")
    if resident is not None:
        resident = np.asarray(resident, bool).astype(np.uint8).ravel()
    return replay, sequence_offsets, state, next_state, resident
