"""The tokens that a module's experts have been given, wherever they ran."""

from typing import Any

import torch
from torch import Tensor

from moekit.torch import _cuda


class LoadCounter:
    """A load is a count for each expert, and then that of the tokens."""

    def __init__(self, choices: int) -> None:
        self.choices = choices
        self._totals: dict[torch.device | None, Tensor] = {}  # Passes only ever add to these.
        self._starts = dict.fromkeys(("window", "lifetime"), self.on(None).clone())

    def on(self, gpu: torch.device | None) -> Tensor:
        if gpu not in self._totals:
            if gpu is not None and _cuda.is_capturing():
                raise RuntimeError("call a moekit layer once before you capture it in a CUDA graph")
            with torch.inference_mode(False):
                zeros = torch.zeros(self.choices + 1, dtype=torch.int64, device="cpu")
                self._totals.setdefault(gpu, zeros.to(gpu))
        return self._totals[gpu]

    def _total(self) -> Tensor:
        for gpu in filter(None, self._totals):
            _cuda.wait(gpu)
        return torch.stack([total.cpu() for total in self._totals.values()]).sum(0)

    def of(self, period: str, reset: bool = False) -> Tensor:
        total, start = self._total(), self._starts[period]
        if reset:
            self._starts[period] = total
        return total - start

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_totals": {None: self._total()}}
