"""Times moekit beside stock transformers, taking turns in one process. Times are medians."""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import moekit
import moekit.torch


def medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """In seconds, after a first round that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def new_block() -> Any:
    """The bf16 block of Qwen3-30B-A3B, with random weights."""
    torch.set_default_dtype(torch.bfloat16)
    block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(norm_topk_prob=True))
    for parameter in block.parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-2:]) * 0.02)
    return block


def run_block(block: Any, implementation: str, tokens: int) -> None:
    block.experts.config._experts_implementation = implementation
    # New input each time, so that the experts are not in cache. Making it takes next to no time.
    x = INPUTS[torch.randint(len(INPUTS), (1, tokens))].requires_grad_(torch.is_grad_enabled())
    y = block(x)
    if torch.is_grad_enabled():
        y.backward(x.detach())
        block.zero_grad()


def time_block(names: tuple[str, ...], sizes: tuple[int, ...]) -> None:
    block, ratios = new_block(), []
    for tokens in sizes:
        calls: dict[str, Callable[[], object]] = {
            n: partial(run_block, block, n, tokens) for n in names
        }
        times = medians(calls, 5 if tokens > 32 else 15)
        ratios.append(min(times[name] for name in names if name != "moekit") / times["moekit"])
        print(tokens, *(f"{n} {t * 1e3:.2f} ms" for n, t in times.items()), f"{ratios[-1]:.2f}x")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")


def time_calls() -> None:
    """A layer so small that a whole call bounds what Python adds."""
    config = {"d_model": 8, "router": {"top_k": 1}, "experts": {"count": 2, "hidden": 8}}
    x = torch.ones(1, 8)
    calls: dict[str, Callable[[], object]] = {
        "MoELayer": partial(moekit.MoELayer(config), x.clone().numpy()),
        "MoE": partial(moekit.torch.MoE(config).eval(), x),
    }
    for name, seconds in medians(calls, 5000).items():
        print(f"{name} {seconds * 1e6:.1f} us")


def load(options: argparse.Namespace) -> Any:
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)


def time_model(options: argparse.Namespace) -> None:
    models = {"grouped_mm": load(options), "eager": load(options)}
    models["eager"].set_experts_implementation("eager")
    for weights in ("bf16", "int8", "int4"):
        models[weights] = moekit.accelerate(copy.deepcopy(models["eager"]), weights)
    prompt = read_tokens(options)[:, :512]
    reading = medians({n: partial(m, prompt, logits_to_keep=1) for n, m in models.items()}, 3)
    limits = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}
    writing = medians(
        {n: partial(m.generate, prompt[:, :1], **limits) for n, m in models.items()}, 3
    )
    for name in models:
        print(f"{name}: prompt {512 / reading[name]:.0f}/s, generation {16 / writing[name]:.1f}/s")


def read_tokens(options: argparse.Namespace) -> Any:
    text = options.text.read_text(encoding="utf-8")
    return AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids


def measure_quality(options: argparse.Namespace) -> None:
    """Perplexity on the text's first 2048 tokens, and then the process's resident memory."""
    model = load(options)
    if options.weights:
        moekit.accelerate(model, options.weights)
    windows = read_tokens(options)[:, :2048].view(4, 1, 512)
    loss = statistics.mean(model(window, labels=window).loss.item() for window in windows)
    status = Path("/proc/self/status").read_text()
    resident = int(status.split("VmRSS:")[1].split()[0]) >> 10
    print(f"{options.weights or 'stock'}: perplexity {math.exp(loss):.2f}, {resident} MiB")


INPUTS = torch.randn(8192, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
BENCHMARKS: dict[str, Callable[[argparse.Namespace], None]] = {
    "block": lambda _: time_block(("eager", "grouped_mm", "moekit"), (1, 8, 32, 128, 512, 2048)),
    "train": lambda _: time_block(("grouped_mm", "moekit"), (512, 2048)),
    "call": lambda _: time_calls(),
    "model": time_model,
    "quality": measure_quality,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, default="/usr/share/common-licenses/GPL-3")
    parser.add_argument("--weights", help="for `quality`; without it, stock transformers")
    arguments = parser.parse_args()
    with torch.set_grad_enabled(arguments.benchmark == "train"):
        BENCHMARKS[arguments.benchmark](arguments)
