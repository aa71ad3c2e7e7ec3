"""The tokens that a module's experts have been given, wherever they ran."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moekit import _core
from moekit.torch import _cuda
from moekit.torch._ranks import Transport
from moekit.torch._slot import Slot


class LoadCounter:
    """A load is a count for each expert, that of the tokens, and the router's `observed` sums."""

    observed = 0  # Earlier pickles lack it.
    last_routing: _core.Routed | None = None

    def __init__(self, choices: int, observed: int = 0) -> None:
        self.choices, self.observed = choices, observed
        self._totals: dict[torch.device | None, Tensor] = {}  # Passes only ever add to these.
        self._starts = dict.fromkeys(("window", "lifetime"), self.on(None).clone())

    def on(self, gpu: torch.device | None) -> Tensor:
        if gpu not in self._totals:
            if gpu is not None and _cuda.is_capturing():
                raise RuntimeError("call a moekit layer once before you capture it in a CUDA graph")
            with torch.inference_mode(False):
                zeros = torch.zeros(
                    self.choices + 1 + self.observed, dtype=torch.int64, device="cpu"
                )
                self._totals.setdefault(gpu, zeros.to(gpu))
        return self._totals[gpu]

    def _total(self) -> Tensor:
        for gpu in filter(None, self._totals):
            _cuda.wait(gpu)
        return torch.stack([total.cpu() for total in self._totals.values()]).sum(0)

    def of(self, period: str, reset: bool = False) -> Tensor:
        """Without the observed sums."""
        return self.whole(period, reset)[: self.choices + 1]

    def whole(self, period: str, reset: bool = False) -> Tensor:
        total, start = self._total(), self._starts[period]
        if reset:
            self._starts[period] = total
        return total - start

    def update_router(
        self, config: str, buffers: Mapping[str, Tensor], replicas: "Iterable[dist.ProcessGroup]"
    ) -> float:
        """Updates a router's `buffers` from the window, and returns its load ratio."""
        load = self.whole("window", reset=True)
        for group in replicas:
            load = Transport(group).reachable(load)
            dist.all_reduce(load, group=group)
        layer = _core.Layer.create_router(config, [])
        for name, values in buffers.items():
            layer.write(name, Slot(name).to_core(values.clone()), 1)
        counts, observed = load.tensor_split([self.choices + 1])
        ratio = layer.update_router(_core.Load(counts.tolist(), observed.tolist()))
        for name, values in buffers.items():
            values.copy_(torch.from_numpy(layer.read(name, False)))
        return ratio

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_totals": {None: self._total()}, "last_routing": None}
