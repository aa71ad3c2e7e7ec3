"""A `torch.distributed` process group as the ranks of the core."""

import operator
import weakref
from collections.abc import Iterable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from moekit import _core

# Layers on one group share their ranks, which can then tell the layers apart. These last as long as
# the group, since a layer need not die at the same time on every rank.
_ranks: "weakref.WeakKeyDictionary[dist.ProcessGroup, _core.Ranks]" = weakref.WeakKeyDictionary()


class Transport:
    """What the core calls. Arrays are DLPack capsules of bytes, valid during the call."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group = weakref.ref(group)
        self.rank = dist.get_rank(group)
        self.ranks = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of process_group")
        backends = dist.get_backend_config(group).split(",")
        self.takes_cuda = "cuda:nccl" in backends
        self._takes_cpu = any(backend.startswith("cpu:") for backend in backends)

    def cuda_index(self) -> int:
        return torch.cuda.current_device()

    def reachable(self, tensor: Tensor) -> Tensor:
        """`tensor`, or a copy where the group can use it."""
        if tensor.is_cpu:
            return tensor if self._takes_cpu else tensor.cuda()
        return tensor if self.takes_cuda else tensor.cpu()

    def all_to_all(
        self, sent: Any, sent_counts: list[int], received: Any, counts: list[int], item_bytes: int
    ) -> None:
        source = torch.from_dlpack(sent).view(sum(sent_counts), item_bytes)
        target = torch.from_dlpack(received).view(sum(counts), item_bytes)
        arrived = self.reachable(target)
        dist.all_to_all_single(arrived, self.reachable(source), counts, sent_counts, self._group())
        _finish(arrived, target)

    def all_reduce(self, values: Any, dtype: str) -> None:
        target = torch.from_dlpack(values).view(getattr(torch, dtype))
        total = self.reachable(target)
        dist.all_reduce(total, group=self._group())
        _finish(total, target)


def _finish(result: Tensor, target: Tensor) -> None:
    if result is not target:
        target.copy_(result)
    if target.is_cuda:
        torch.cuda.current_stream().synchronize()


class Division:
    """How one layer's experts are divided among the ranks of a group."""

    def __init__(
        self, group: "dist.ProcessGroup", load: Iterable[int] | None, combine: str
    ) -> None:
        if combine not in ("sums", "rows"):
            raise ValueError(f"combine is {combine!r}, but must be 'sums' or 'rows'")
        self.group = group
        self.transport = Transport(group)
        self._ranks = _ranks[group] = _ranks.get(group) or _core.Ranks(self.transport)
        counts = [] if load is None else [operator.index(count) for count in load]
        self.parallelism = _core.Parallelism(self._ranks, counts, combine == "rows")

    def describe(self, part: _core.Layer) -> None:
        self.names = part.divided()  # Of the divided parameters.
        self._experts = [part.experts_of(rank) for rank in range(self.transport.ranks)]
        self.held, self.experts = self._experts[self.transport.rank], sum(map(len, self._experts))

    def collect(self, purpose: str, text: str = "") -> list[str]:
        """Every rank's `text`. Fails if another rank has come for another purpose."""
        return self._ranks.collect(purpose, text)

    def numbers(self, purpose: str, number: float) -> list[float]:
        """Every rank's `number`."""
        return [float(text) for text in self.collect(purpose, repr(number))]

    def report(self, message: str) -> None:
        """Makes the other ranks' next call fail with `message`."""
        self._ranks.report(message)

    def gather(self, name: str, part: Tensor) -> Tensor:
        """The experts of all ranks, in main memory."""
        self.collect(f"gathering {name} ({part.dtype})")
        transport, part = self.transport, part.detach().as_subclass(Tensor)
        whole = part.new_empty((self.experts, *part.shape[1:]), device="cpu")
        for rank, experts in enumerate(self._experts):
            own = rank == transport.rank
            piece = part if own else part.new_empty((len(experts), *part.shape[1:]))
            piece = transport.reachable(piece.contiguous())
            dist.broadcast(piece, dist.get_global_rank(self.group, rank), self.group)
            whole[experts] = piece.cpu()
        return whole

    def select(self, name: str, whole: Tensor) -> Tensor:
        """This rank's experts."""
        if whole.shape[:1] != (self.experts,):
            raise ValueError(
                f"{name} is {list(whole.shape)}, but must hold all {self.experts} experts"
            )
        return whole[self.held]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a layer on a process group cannot be pickled: save its state_dict()")
