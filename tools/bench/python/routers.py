"""Measures other routers, and pruning, on a published model.

    python tools/bench/python/routers.py top-k
    python tools/bench/python/routers.py batch --plot docs/images/batch_aware.svg
    python tools/bench/python/routers.py prune
    python tools/bench/python/routers.py cache

The text is Python's reference manual, which comes with Python. Calibration, and --tune, read its
first half; all else reads the second.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit


def windows(options: argparse.Namespace, count: int, length: int, tuning: bool) -> Tensor:
    """Evenly spread. Topics repeat each other's paragraphs, so only the first copy is kept."""
    paragraphs = (part for key in sorted(topics) for part in topics[key].split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    half = ids.chunk(2)[0 if tuning else 1]
    return half.unfold(0, length, (len(half) - length) // count)[:count]


def load(options: argparse.Namespace, **arguments: Any) -> nn.Module:
    """Float32 activations, which are far faster than bfloat16 on most CPUs."""
    return moekit.load_model(options.model, options.weights, dtype=torch.float32, **arguments)


def perplexity(model: nn.Module, data: Tensor) -> float:
    return moekit.compare(model, [], data.split(2))["original"].perplexity


def top_k(options: argparse.Namespace) -> None:
    ids = windows(options, 1, options.tokens or 256, options.tune)
    ours = load(options, router={"top_k": 4})(ids).logits
    stock = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, num_experts_per_tok=4, experts_implementation="eager"
    )
    for layer in stock.model.layers:  # In float32 a layer at a time, to save memory.
        layer.register_forward_pre_hook(lambda module, _: module.float() and None)
        layer.register_forward_hook(lambda module, *_: module.to("meta") and None)
    for module in (stock.model.embed_tokens, stock.model.norm, stock.lm_head):
        module.float()
    theirs = stock(ids).logits
    same = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    print(f"logits differ by {(ours - theirs).norm() / theirs.norm():.1e}; same choice: {same:.1%}")


def batch(options: argparse.Namespace) -> None:
    routers: list[dict[str, Any]] = [{"top_k": k} for k in (3, 4, 5, 6)]
    routers += [{"type": "batch_aware", "keep": keep} for keep in (1, 2, 3, 4)]
    data = windows(options, 16, options.tokens or 128, options.tune)
    comparison = moekit.compare(
        load(options), options.routers or routers, data, report=options.report
    )
    print(comparison)
    if options.plot:
        options.plot.write_text(comparison.chart())


def prune(options: argparse.Namespace) -> None:
    calibration = windows(options, 32, 256, tuning=True).split(2)
    data = windows(options, 16, options.tokens or 256, options.tune)
    print(f"all experts: {perplexity(load(options), data):.2f}", flush=True)
    for by in ("load", "saliency"):
        found = perplexity(moekit.prune(load(options), options.keep, calibration, by=by), data)
        print(f"{options.keep} by {by}: {found:.2f}", flush=True)


def cache(options: argparse.Namespace) -> None:
    """Each sequence is decoded alone, a token at a time."""
    data = windows(options, 4, options.tokens or 256, options.tune).split(1)
    modules = [module for module in load(options).modules() if hasattr(module, "resident")]
    half = sum(module.down_proj.engine.layer.summary()[2] for module in modules) // 2
    del modules
    for router in options.routers or [None, {"type": "cache_aware"}]:
        model = load(options, memory=half, router=router)
        result = moekit.compare(model, [], data, decode=True)["original"]
        stats = moekit.paging_stats(model)
        print(
            f"{router}: perplexity {result.perplexity:.3f}, {stats.misses} misses, "
            f"{stats.hits} hits, {stats.bytes_read / 1e9:.1f} GB read",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    tasks = {"top-k": top_k, "batch": batch, "prune": prune, "cache": cache}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--weights", help="the experts' format")
    parser.add_argument("--tokens", type=int, help="in a sequence")
    parser.add_argument("--routers", type=json.loads, help="a JSON list, for batch and cache")
    parser.add_argument("--keep", type=int, default=24, help="for prune")
    parser.add_argument("--plot", type=Path, help="an SVG file, for batch")
    parser.add_argument("--report", type=Path, help="an HTML file, for batch")
    parser.add_argument("--tune", action="store_true", help="measure on the first half of the text")
    options = parser.parse_args()
    tasks[options.task](options)


if __name__ == "__main__":
    main()
