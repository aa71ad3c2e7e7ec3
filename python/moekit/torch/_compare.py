"""Measures a language model with each of several routers."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from moekit import _core
from moekit._config import PathLike, read_config
from moekit.torch._blocks import caches_in, module_of
from moekit.torch._data import Tokens, batches_of, evaluating
from moekit.torch._routers import replace_routers
from moekit.torch._trace import RoutingTrace

type Router = Mapping[str, Any] | str | None

ORIGINAL = "original"
_CHART = "Loss minus the original's, in nats a token"
_COLUMN_HELP = (
    "Difference: the loss minus the original's, in nats a token, sequence by sequence, with its "
    "95% interval. KL: the divergence from the original's predictions. Load ratio: the busiest "
    "expert's load over the mean, in the least even layer. Experts: those that a token goes to. "
    "Distinct: those that a layer reads for a batch's tokens at one position, as in decoding."
)


@dataclass(frozen=True)
class Result:
    router: dict[str, Any]
    perplexity: float
    difference: _core.Estimate | None  # Of the loss, from the original's.
    kl: float
    load: dict[str, NDArray[np.int64]]  # As `expert_load`.
    load_ratio: float
    experts_per_token: float
    distinct_experts: float
    tokens_per_second: float


@dataclass
class _Tally:
    losses: list[float] = field(default_factory=list)  # The mean of each sequence.
    loss: float = 0
    kl: float = 0
    predictions: int = 0
    tokens: int = 0
    seconds: float = 0
    load: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    distinct: list[int] = field(default_factory=list)

    def add_predictions(self, batch: Tokens, logits: Tensor, original: Tensor) -> None:
        # A sequence at a time, since logits are large.
        for ids, mask, *both in zip(*batch, logits, original, strict=True):
            if not (scored := (mask[:-1] * mask[1:]).bool()).any():
                continue
            ours, theirs = (values[:-1][scored].float().log_softmax(-1) for values in both)
            losses = -ours.gather(1, ids[1:][scored, None]).double()
            self.losses.append(float(losses.mean()))
            self.loss += float(losses.sum())
            terms = torch.where(theirs == ours, 0, theirs.exp() * (theirs - ours))
            self.kl += float(terms.sum(-1).double().sum())
            self.predictions += len(losses)
        self.tokens += int(batch.attention_mask.count_nonzero())

    def add_routing(self, trace: RoutingTrace) -> None:
        for name, passes in trace.passes.items():
            for ids, *_ in passes:
                counts = np.bincount(ids[ids >= 0], minlength=trace.choices[name])
                self.load[name] = self.load.get(name, 0) + counts
                steps = np.moveaxis(ids, -2, 0)
                self.distinct += [len(np.unique(s[s >= 0])) for s in steps if (s >= 0).any()]

    def result(self, router: dict[str, Any], original: "_Tally") -> Result:
        loads = [counts for counts in self.load.values() if counts.any()]
        paired = _core.Estimate.of_differences(self.losses, original.losses)
        return Result(
            router=router,
            perplexity=float(np.exp(self.loss / self.predictions)),
            difference=None if self is original else paired,
            kl=self.kl / self.predictions,
            load=self.load,
            load_ratio=max((float(counts.max() / counts.mean()) for counts in loads), default=1),
            experts_per_token=float(sum(map(np.sum, loads)) / (self.tokens * len(self.load))),
            distinct_experts=float(np.mean(self.distinct or [0])),
            tokens_per_second=self.tokens / self.seconds,
        )


class Comparison(Mapping[str, Result]):
    """A result for each router by name, the original first. Printing it gives a table."""

    def __init__(self, summary: str, results: dict[str, Result], sequences: int) -> None:
        self._summary, self._results, self._sequences = summary, results, sequences

    def __getitem__(self, name: str) -> Result:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def _rows(self) -> list[list[str]]:
        rows = [
            [
                "router",
                "perplexity",
                "difference",
                "KL",
                "load ratio",
                "experts",
                "distinct",
                "tokens/s",
            ]
        ]
        for name, r in self.items():
            quality = f"{r.perplexity:.2f}", str(r.difference or "baseline"), f"{r.kl:.4f}"
            load = (f"{v:.2f}" for v in (r.load_ratio, r.experts_per_token, r.distinct_experts))
            rows.append([name, *quality, *load, f"{r.tokens_per_second:.0f}"])
        return rows

    def _notes(self) -> list[str]:
        noisy = any(r.difference and r.difference.within_noise for r in self.values())
        return [_core.noise_note(ORIGINAL, "sequence", self._sequences)] if noisy else []

    def __repr__(self) -> str:
        return "\n".join(
            [self._summary, "", _core.text_table(self._rows()), *self._notes()]
        ).rstrip()

    def chart(self) -> str:
        """The added loss against distinct experts, as SVG, with a line for each type of router."""
        lines: dict[str, list[tuple[float, float, float]]] = {}
        for name, result in self.items():
            added = result.difference
            line = result.router.get("type", "top_k" if result.router.keys() <= {"top_k"} else name)
            height = (added.mean, added.margin or 0) if added else (0, 0)
            lines.setdefault(line, []).append((result.distinct_experts, *height))
        series = [(name, sorted(points)) for name, points in lines.items()]
        return _core.line_chart(_CHART, "distinct experts that a layer reads for a batch", series)

    def html(self) -> str:
        """The report, a page that loads nothing and runs no script."""
        title, maps = "Expert load by layer", []
        for name, result in self.items():
            columns = [(c / (c.mean() or 1)).tolist() for c in result.load.values()]
            maps.append((name, _core.heat_map(title, columns, "layer 0", str(len(columns) - 1))))
        about_chart = "A band is a 95% interval."
        about_maps = (
            "A row for each expert, and a column for each MoE layer: the load over the mean."
        )
        sections = [
            ("Quality against experts read", about_chart, "", 460, [(_CHART, self.chart())]),
            (title, about_maps, _core.heat_map_legend(), 260, maps),
        ]
        configs = [(name, json.dumps(result.router, indent=2)) for name, result in self.items()]
        return _core.report_page(
            self._summary, self._rows(), self._notes(), _COLUMN_HELP, sections, configs
        )

    def save(self, path: PathLike) -> None:
        """Writes the report. The file appears whole or not at all."""
        _core.write_file(_report_path(path), self.html())


def _report_path(given: PathLike) -> Path:
    path = Path(given).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists():
        with path.open("rb") as file:
            if file.read(15).lower() not in (b"", b"<!doctype html>"):
                raise FileExistsError(f"{path} exists, and is not a report")
    return path


def _named(routers: Mapping[str, Router] | Iterable[Router] | str) -> dict[str, dict[str, Any]]:
    def plain(router: Router) -> dict[str, Any]:
        if not isinstance(router, Mapping | str | None):
            raise TypeError(f"routers holds {router!r}, which is neither a dict nor a type's name")
        return read_config({"type": router} if isinstance(router, str) else router or {})

    def name_of(router: dict[str, Any]) -> str:
        options = [f"{key}={value}" for key, value in router.items() if key != "type"]
        return " ".join([str(router.get("type", "")), *options]).strip() or ORIGINAL

    if isinstance(routers, str) or (isinstance(routers, Mapping) and "type" in routers):
        routers = [routers]
    if isinstance(routers, Mapping):
        named = {str(name): plain(router) for name, router in routers.items()}
    else:
        named = {name_of(router): router for router in map(plain, routers)}
    if named.get(ORIGINAL):
        raise ValueError(f'"{ORIGINAL}" names the model\'s own routers: choose another name')
    return {ORIGINAL: {}} | named


def _predict(model: nn.Module, batch: Tokens, decode: bool) -> Tensor:
    ids, mask = batch
    if not decode:
        return model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    logits = []
    cache: dict[str, Any] = {}
    for end in range(1, ids.shape[1] + 1):
        step = {"input_ids": ids[:, end - 1 : end], "attention_mask": mask[:, :end]}
        output = model(**step, **cache, use_cache=True)
        cache = caches_in(output)
        logits.append(output.logits)
    return torch.cat(logits, 1)


def compare(
    given: object,
    routers: Mapping[str, Router] | Iterable[Router],
    data: Any,
    report: PathLike | None,
    decode: bool,
) -> Comparison:
    model, named = module_of(given), _named(routers)
    batches = batches_of(data, model)
    if not any((mask[:, :-1] * mask[:, 1:]).any() for _, mask in batches):
        raise ValueError("data has no sequence of two tokens or more")
    if report is not None:
        _report_path(report)
    for name, router in named.items():  # Whatever is refused is refused before the long part.
        try:
            replace_routers(model, router).close()
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    tallies = {name: _Tally() for name in named}
    with evaluating(model):
        _predict(model, Tokens(*(t[:1, :16] for t in batches[0])), False)  # Warms up.
        for batch in batches:
            for name, router in named.items():
                with replace_routers(model, router), RoutingTrace(model) as trace:
                    start = time.perf_counter()
                    logits = _predict(model, batch, decode)
                    logits[0, 0, 0].item()  # Waits for a GPU.
                    tallies[name].seconds += time.perf_counter() - start
                if name == ORIGINAL:
                    original = logits
                tallies[name].add_predictions(batch, logits, original)
                tallies[name].add_routing(trace)
    first = tallies[ORIGINAL]
    summary = (
        f"{getattr(model, 'name_or_path', '') or type(model).__name__}: {first.tokens} tokens in "
        f"{len(first.losses)} sequences, {len(batches[0].input_ids)} a batch, "
        f"{'a token at a time' if decode else 'each batch in one pass'}"
    )
    results = {name: tallies[name].result(router, first) for name, router in named.items()}
    comparison = Comparison(summary, results, len(first.losses))
    if report is not None:
        comparison.save(report)
    return comparison
