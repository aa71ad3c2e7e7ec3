"""Times moekit.torch.MoE beside its PyTorch peers in bf16, and prints each target by its result.

All share one set of weights and take turns. Times are medians, router included. The exit status is
1 if a peer's results differ from ours; a target that is missed is only reported.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from moekit.torch import MoE

type Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of the input, the ids and the weights.
type Job = Callable[[], object]

OURS, TRANSFORMERS, GROUPED, LIGER = "moekit", "transformers", "torch._grouped_mm", "Liger"
TINY = {"d_model": 64, "router": {"top_k": 2}, "experts": {"count": 8, "hidden": 32}}
# Of a result's norm. bf16 has 8 bits, and each implementation rounds at other steps.
TOLERANCE = 2e-2


class Gather(torch.autograd.Function):
    """`x[picks]`, where `places` has the picks of each row. Its backward needs no atomic sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, picks: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, picks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        rows = grads[0].index_select(0, places.flatten())
        return rows if places.ndim == 1 else rows.unflatten(0, places.shape).sum(1), None, None


def grouped_experts(gate_up: Tensor, down: Tensor, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    """Sorts the rows by expert, multiplies them in groups, and sums each token's. Never waits."""
    experts, order = ids.flatten().sort()
    every = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    rows = Gather.apply(x, order // ids.shape[1], places.view_as(ids))
    gate, up = torch._grouped_mm(rows, gate_up.mT, ends).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up * gates.flatten()[order, None]
    outputs = torch._grouped_mm(hidden, down.mT, ends)
    return Gather.apply(outputs, places, order).unflatten(0, ids.shape).sum(1)


def liger_experts(gate_up: Tensor, down: Tensor, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), gates)


def compile_liger(config: dict[str, Any], part: int, parts: int) -> None:
    """Puts a share of Liger's candidate kernels in Triton's cache. One process takes minutes."""
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            kernel.configs = kernel.configs[part::parts] or kernel.configs
    width, hidden, top_k = config["d_model"], config["experts"]["hidden"], config["router"]["top_k"]
    count, tokens = 16, 1024  # The kernels depend on neither.
    new = partial(torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    ids = torch.rand(tokens, count, device="cuda").topk(top_k).indices
    weights = new(count, 2 * hidden, width), new(count, width, hidden)
    y = liger_experts(*weights, new(tokens, width), ids, new(tokens, top_k))
    y.backward(torch.randn_like(y))
    torch.cuda.synchronize()
    print("Compiled")


class Field:
    """Our layer and its peers."""

    def __init__(self, config: dict[str, Any], device: str) -> None:
        self.device, self.on_gpu = device, device == "cuda"
        self.width = config["d_model"]
        self.ours = MoE(config).to(device, torch.bfloat16).eval()
        settings = Qwen3MoeConfig(
            hidden_size=self.width,
            moe_intermediate_size=config["experts"]["hidden"],
            num_experts=config["experts"]["count"],
            num_experts_per_tok=config["router"]["top_k"],
            norm_topk_prob=True,
        )
        settings._experts_implementation = "grouped_mm"
        with torch.device("meta"):
            self.block = Qwen3MoeSparseMoeBlock(settings)
        self.weights = self.ours.experts.gate_up, self.ours.experts.down
        self.block.experts.gate_up_proj, self.block.experts.down_proj = self.weights
        self.block.gate.weight = self.ours.router.weight
        self.peers: dict[str, Experts] = {
            TRANSFORMERS: self.block.experts,
            GROUPED: partial(grouped_experts, *self.weights),
        }
        if self.on_gpu and importlib.util.find_spec("liger_kernel"):
            self.peers[LIGER] = partial(liger_experts, *self.weights)
        self.all_agree = True

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def forward(self, name: str, x: Tensor) -> Tensor:
        if name == OURS:
            return self.ours(x)
        _, gates, ids = self.block.gate(x)
        return self.peers[name](x, ids, gates)

    def both(self, name: str, x: Tensor, grad_y: Tensor) -> None:
        torch.autograd.grad(self.forward(name, x), [x, *self.ours.parameters()], grad_y)

    def seconds(self, jobs: dict[str, Job], rounds: int = 7) -> dict[str, float]:
        """After two rounds that are not counted, in which memory settles and kernels are tuned."""
        wait = torch.cuda.synchronize if self.on_gpu else lambda: None
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(rounds + 2):
            for name, job in jobs.items():
                wait()
                start = time.perf_counter()
                job()
                wait()
                times[name].append(time.perf_counter() - start)
        return {name: statistics.median(values[2:]) for name, values in times.items()}

    def ceilings(self) -> tuple[float, float]:
        """Bytes a second of a copy, and operations a second of a dense product."""
        size, repeats = 8192 if self.on_gpu else 256, 4
        source, a, b = self.random(8 * size, size), self.random(size, size), self.random(size, size)
        target = torch.empty_like(source)
        times = self.seconds(
            {
                "copy": lambda: [target.copy_(source) for _ in range(repeats)],
                "product": lambda: [a @ b.T for _ in range(repeats)],
            }
        )
        return 2 * source.nbytes * repeats / times["copy"], 2 * size**3 * repeats / times["product"]

    def check(self, names: list[str], tokens: int) -> None:
        """The peers' own router rounds its logits to bf16, and so breaks near ties differently.

        Here they get our choices, which must be those of f32 logits, weighed in PyTorch.
        """
        x, grad_y = (
            self.random(tokens, self.width).requires_grad_(),
            self.random(tokens, self.width),
        )
        ids = torch.from_numpy(self.ours.route(x.detach()).ids).to(self.device, torch.int64)

        def results(y: Tensor) -> list[Tensor]:
            return [y.detach(), *torch.autograd.grad(y, [x, *self.ours.parameters()], grad_y)]

        expected = results(self.ours(x))
        for name in names:
            logits = x.float() @ self.ours.router.weight.float().T
            chosen = logits.gather(1, ids)
            best = logits.topk(ids.shape[1]).values
            errors = [relative_error(chosen.sort(descending=True).values, best)]
            found = results(self.peers[name](x, ids, chosen.softmax(-1).to(x.dtype)))
            errors += map(relative_error, found, expected)
            agrees = all(error <= TOLERANCE for error in errors)
            self.all_agree &= agrees
            print(
                f"T = {tokens}: output and gradients of {name} {'agree' if agrees else 'DIFFER'}, "
                f"relative error {float(torch.tensor(errors).max()):.4f}"
            )


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.detach().float(), expected.detach().float()
    return float((found - expected).norm() / expected.norm())


class Targets:
    def __init__(self, judged: bool) -> None:
        self.judged = judged
        self.verdicts: list[str] = []

    def show(self, what: str, value: float | None, least: float) -> None:
        verdict = "met" if value is not None and value >= least else "MISSED"
        self.verdicts.append(verdict if self.judged and value is not None else "skipped")
        shown = "-" if value is None else f"{value:.2f}"
        print(f"    {what:<44}{shown:>7}   target {least:<5g}{self.verdicts[-1]}")


def show_times(title: str, times: dict[str, float]) -> None:
    print(f"{title}:", ", ".join(f"{name} {1e3 * value:.3f} ms" for name, value in times.items()))


@torch.no_grad()
def time_small(field: Field, tokens: int, bandwidth: float, targets: Targets) -> None:
    """Each pass has other tokens, and so other experts, than those that the cache holds."""
    batches = field.random(32, tokens, field.width).unbind()

    def run(name: str) -> None:
        for x in batches:
            field.forward(name, x)

    jobs: dict[str, Job] = {name: partial(run, name) for name in (OURS, TRANSFORMERS, GROUPED)}
    if field.on_gpu:
        run(OURS)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run(OURS)
        jobs["moekit in a graph"] = graph.replay
    times = {name: value / len(batches) for name, value in field.seconds(jobs).items()}
    used = statistics.mean(len(set(field.ours.route(x).ids.flat)) for x in batches)
    times["floor"] = used * sum(weight[0].nbytes for weight in field.weights) / bandwidth
    show_times(f"T = {tokens}", times)
    if tokens >= 8:
        best = min(times[OURS], times.get("moekit in a graph", times[OURS]))
        targets.show("share of the bandwidth floor", times["floor"] / best, 0.8)
    targets.show("speed over transformers, both eager", times[TRANSFORMERS] / times[OURS], 2)


def time_large(field: Field, peer: str, least: float, tokens: int, targets: Targets) -> None:
    x, grad_y = (
        field.random(tokens, field.width).requires_grad_(),
        field.random(tokens, field.width),
    )
    top_k = field.ours.config["router"]["top_k"]
    operations = 2 * tokens * top_k * sum(weight[0].numel() for weight in field.weights)
    names = [OURS, peer, TRANSFORMERS] if peer == GROUPED else [OURS, peer]
    forward: dict[str, Job] = {name: partial(field.forward, name, x) for name in names}
    both: dict[str, Job] = {name: partial(field.both, name, x, grad_y) for name in names}
    for title, jobs, products in (("forward", forward, 1), ("forward and backward", both, 3)):
        times = field.seconds(jobs)
        show_times(f"T = {tokens}, {title}", times)
        ours = times[OURS]
        targets.show(f"speed over {peer}", times[peer] / ours, least)
        print(f"    {'TFLOP/s':<44}{products * operations / ours / 1e12:7.1f}   toward 500")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try it on the CPU, with a tiny layer")
    parser.add_argument("--compile-liger", type=int, nargs=2, metavar=("PART", "PARTS"))
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --cpu tries the script without one")
    config = TINY if options.cpu else json.loads(Path(__file__).with_name("a.json").read_text())
    if options.compile_liger:
        compile_liger(config, *options.compile_liger)
        return 0
    torch.manual_seed(0)
    field = Field(config, "cpu" if options.cpu else "cuda")
    name = "The CPU" if options.cpu else torch.cuda.get_device_name()
    bandwidth, peak = field.ceilings()
    print(f"{name}, PyTorch {torch.__version__}; the targets are for an H100")
    print(f"Ceilings: copy {bandwidth / 1e9:.0f} GB/s, dense bf16 {peak / 1e12:.1f} TFLOP/s")
    targets = Targets(judged=not options.cpu)
    field.check([TRANSFORMERS, GROUPED], 8)
    for tokens in (1, 8) if options.cpu else (1, 2, 4, 8, 16, 32, 64):
        time_small(field, tokens, bandwidth, targets)
    large = (256,) if options.cpu else (8192, 32768)
    # Liger comes last, so that its slow tuning or its failure costs no other result.
    for peer, least in ((GROUPED, 1.5), (LIGER, 1.0)):
        if peer not in field.peers:
            print(f"{peer}: skipped (it needs a GPU, and its wheel in the bundle)")
            targets.show(f"speed over {peer}", None, least)
            continue
        field.check([peer], large[0])
        for tokens in large:
            time_large(field, peer, least, tokens, targets)
    counts = (f"{targets.verdicts.count(word)} {word}" for word in ("met", "MISSED", "skipped"))
    print("Targets:", ", ".join(counts))
    return 0 if field.all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
