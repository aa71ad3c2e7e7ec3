from enum import Enum
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

type _Path = str | PathLike[str]
type _Array = Any  # An object or a capsule that speaks DLPack.
type _Table = tuple[NDArray[np.int32], NDArray[np.float32], int]
type _Wanted = list[tuple[str, bool]]

class Load:
    @property
    def counts(self) -> NDArray[np.int64]: ...
    @property
    def tokens(self) -> int: ...
    @property
    def ratio(self) -> float: ...
    @property
    def shares(self) -> list[float]: ...

class Statistics:
    def __init__(self, experts: int, /) -> None: ...
    @property
    def window(self) -> Load: ...
    @property
    def lifetime(self) -> Load: ...
    def add(self, counts: list[int], tokens: int, /) -> None: ...
    def reset_lifetime(self) -> None: ...

class Tape: ...

class GpuTape:
    def __init__(self, activations: bool, /) -> None: ...

class Written(Enum):
    NOT = 0
    COPIED = 1
    LENT = 2

class Ranks:
    def __init__(self, transport: object, /) -> None: ...
    def collect(self, purpose: str, text: str, /) -> list[str]: ...
    def report(self, message: str, /) -> None: ...

class Parallelism:
    def __init__(self, ranks: Ranks, load: list[int], each_row: bool, /) -> None: ...

class Layer:
    @staticmethod
    def read_config(path: _Path, /) -> str: ...
    @staticmethod
    def stored_config(path: _Path, layer: int | None, weights: str | None, /) -> str: ...
    @staticmethod
    def create(
        config: str, values: dict[str, _Array], /, parallelism: Parallelism | None = None
    ) -> Layer: ...
    @staticmethod
    def load(
        path: _Path, layer: int | None, config: str, /, parallelism: Parallelism | None = None
    ) -> Layer: ...
    @staticmethod
    def load_checkpoint(path: _Path, threads: int, /) -> Layer: ...
    def save(self, path: _Path, /) -> None: ...
    def save_checkpoint(self, path: _Path, /) -> None: ...
    def part(self, parallelism: Parallelism, /) -> Layer: ...
    def divided(self) -> list[str]: ...
    def experts_of(self, rank: int, /) -> list[int]: ...
    def config(self) -> str: ...
    def specs(self) -> dict[str, tuple[list[int], bool]]: ...
    def choices(self) -> int: ...
    def summary(self) -> tuple[int, int, int]: ...
    def read(self, name: str, encoded: bool, /) -> NDArray[Any]: ...
    def write(self, name: str, values: _Array, threads: int, /) -> None: ...
    def forward(
        self, x: _Array, out: _Array, mask: _Array, token_ids: _Array, top_k: int, training: bool, /
    ) -> None: ...
    def route(
        self, x: _Array, mask: _Array, token_ids: _Array, top_k: int, threads: int, /
    ) -> _Table: ...
    def last_routing(self) -> _Table: ...
    def backward(self, grad_y: _Array, grad_x: _Array, /) -> float: ...
    def configure(self, frozen: list[str] | None, options: dict[str, float], /) -> None: ...
    def step(self, options: dict[str, float], /) -> tuple[float, float | None]: ...
    def gradient(self, name: str, /) -> NDArray[np.float32]: ...
    def zero_gradients(self) -> None: ...
    def statistics(self) -> Statistics: ...
    def reset_statistics(self, window: bool, lifetime: bool, /) -> None: ...
    def taped_forward(
        self,
        x: _Array,
        y: _Array,
        mask: _Array,
        token_ids: _Array,
        seed: int,
        loss_weights: list[float],
        tape: Tape | None,
        statistics: Statistics | None,
        threads: int,
        /,
    ) -> float: ...
    def taped_experts(
        self,
        x: _Array,
        y: _Array,
        ids: _Array,
        weights: _Array,
        tape: Tape | None,
        statistics: Statistics | None,
        threads: int,
        /,
    ) -> None: ...
    def taped_backward(
        self,
        tape: Tape,
        grad_y: _Array,
        grad_x: _Array,
        grad_loss: float,
        wanted: _Wanted,
        threads: int,
        /,
    ) -> list[_Array]: ...
    def taped_experts_backward(
        self,
        tape: Tape,
        grad_y: _Array,
        grad_x: _Array,
        grad_weights: _Array,
        wanted: _Wanted,
        threads: int,
        /,
    ) -> list[_Array]: ...
    def update_router(self, statistics: Statistics, /) -> float: ...
    @staticmethod
    def gpu_create(
        stream: int,
        config: str,
        values: dict[str, _Array],
        may_lend: set[str],
        parallelism: Parallelism | None,
        /,
    ) -> Layer: ...
    def gpu_write(self, stream: int, name: str, values: _Array, may_lend: bool, /) -> Written: ...
    def gpu_forward(
        self,
        stream: int,
        x: _Array,
        y: _Array,
        mask: _Array,
        token_ids: _Array,
        seed: int,
        loss_weights: list[float],
        tape: GpuTape,
        counts: _Array,
        statistics: Statistics | None,
        /,
    ) -> float: ...
    def gpu_experts(
        self,
        stream: int,
        x: _Array,
        y: _Array,
        ids: _Array,
        weights: _Array,
        tape: GpuTape,
        counts: _Array,
        /,
    ) -> None: ...
    def gpu_backward(
        self,
        stream: int,
        tape: GpuTape,
        grad_y: _Array,
        grad_x: _Array,
        grad_weights: _Array,
        grad_loss: float,
        results: dict[str, _Array],
        /,
    ) -> None: ...

def free_spare_tapes() -> None: ...
def load_plugin(path: _Path, /) -> None: ...
def routers() -> list[str]: ...
def main(arguments: list[bytes], /) -> int: ...
