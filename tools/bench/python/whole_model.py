"""Times load_model, and then the model's prompts and generation, as llama-bench does.

Generation is fed random tokens, so that it cannot fall into a loop that needs few experts.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import moekit


def counter(file: str, key: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def report(step: str, call: Callable[[], Any]) -> Any:
    start, read = time.perf_counter(), counter("io", "read_bytes")
    result = call()
    seconds, read = time.perf_counter() - start, counter("io", "read_bytes") - read
    now, peak = (counter("status", key) / 2**20 for key in ("VmRSS", "VmHWM"))
    print(
        f"{step}: {seconds:.2f} s, {now:.2f} GiB resident, peak {peak:.2f}, "
        f"{read / 1e6:.0f} MB from the disk at {read / 1e6 / seconds:.0f} MB/s",
        flush=True,
    )
    return result


def tokens_per_second(model: Any, tokens: int, steps: int, rounds: int) -> float:
    speeds = []
    for _ in range(rounds):
        cache, start = None, time.perf_counter()
        for ids in torch.randint(model.config.vocab_size, (steps, 1, tokens)):
            cache = model(ids, past_key_values=cache, logits_to_keep=1).past_key_values
        speeds.append(tokens * steps / (time.perf_counter() - start))
    return statistics.median(speeds)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--weights")
    parser.add_argument("--dense", help='a format, or "off"')
    parser.add_argument("--memory")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--save", help="a folder")
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--generate", type=int, default=32, help="tokens")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    dense: Any = False if options.dense == "off" else options.dense

    def load() -> Any:
        given = {"memory": options.memory, "dtype": options.dtype}
        return moekit.load_model(options.model, options.weights, dense, **given)

    report("imports", lambda: transformers.PreTrainedModel and moekit.MoekitConfig)
    model = report("loading", load)
    report("first token", lambda: model.generate(torch.tensor([[5]]), max_new_tokens=1))
    if options.save:
        report("saving", lambda: model.save_pretrained(options.save))
    for name, tokens, steps in ("prompt", options.prompt, 1), ("generation", 1, options.generate):
        if tokens and steps:
            speed = report(name, partial(tokens_per_second, model, tokens, steps, options.rounds))
            print(f"  {speed:.2f} tokens/s")
            with suppress(ValueError):
                print(f"  {moekit.paging_stats(model)}")


if __name__ == "__main__":
    main()
