"""Times borrowed weights beside packed ones, and beside another build of moekit, in one run.

    python tools/bench/python/borrowing.py OTHER_SITE

OTHER_SITE is a folder that holds the other build's `moekit` package. Each case has a process of its
own, and they take turns. Times are medians. Memory is a process's peak resident size, less what it
held before it made the weights.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PAUSE_SECONDS = 0.05  # For the last process's threads to stop spinning.


def resident_mib(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) >> 10


def new_experts(options: argparse.Namespace) -> Any:
    import torch
    from transformers import GptOssConfig, Qwen3MoeConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    sizes = {"hidden_size": 2048, "experts_implementation": "moekit"}
    if options.layout == "gpt_oss":
        config = GptOssConfig(num_local_experts=options.experts, intermediate_size=768, **sizes)
        return GptOssExperts(config).to(getattr(torch, options.dtype))
    config = Qwen3MoeConfig(num_experts=options.experts, moe_intermediate_size=768, **sizes)
    return Qwen3MoeExperts(config).to(getattr(torch, options.dtype))


def serve(pipe: Connection, site: str | None, mode: str, options: argparse.Namespace) -> None:
    """Answers a number of tokens with the time of one call, and None with the memory."""
    if site is not None:
        sys.path.insert(0, site)
    import torch

    import moekit

    torch.set_default_dtype(getattr(torch, options.dtype))
    model = torch.nn.ModuleDict({"experts": new_experts(options)})  # Its pages are untouched.
    inputs = torch.randn(4096, 2048)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6) if mode == "train" else None
    before = resident_mib("VmRSS")
    for name, shape in [(name, p.shape) for name, p in model.experts.named_parameters()]:
        model.experts.get_parameter(name).data.copy_(torch.randn(shape[1:]) * 0.02)
    if mode == "packed":
        moekit.accelerate(model)
    torch.set_grad_enabled(mode == "train")
    while (tokens := pipe.recv()) is not None:
        x = inputs[torch.randint(len(inputs), (tokens,))].requires_grad_(mode == "train")
        gates, ids = torch.rand(tokens, options.experts, dtype=torch.float32).topk(8)
        start = time.perf_counter()
        y = model.experts(x, ids, gates.to(x.dtype))
        if optimizer is not None:
            y.backward(x.detach())
            optimizer.step()
            optimizer.zero_grad()
        pipe.send(time.perf_counter() - start)
    pipe.send(resident_mib("VmHWM") - before)


def compare(
    cases: dict[str, tuple[str | None, str]], sizes: list[int], options: argparse.Namespace
) -> None:
    """Prints each case's time, and its ratio to the first case's."""
    processes, pipes = multiprocessing.get_context("spawn"), {}
    for name, (site, mode) in cases.items():
        pipes[name], theirs = processes.Pipe()
        processes.Process(target=serve, args=(theirs, site, mode, options), daemon=True).start()
        theirs.close()
    for tokens in sizes:
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(options.rounds):
            for name, pipe in pipes.items():
                time.sleep(PAUSE_SECONDS)
                for call in range(2 + 32 // tokens):
                    pipe.send(tokens)
                    seconds = pipe.recv()
                    if call > 0:  # The first wakes the threads.
                        times[name].append(seconds)
        medians = {name: statistics.median(values) for name, values in times.items()}
        first = next(iter(medians.values()))
        cells = (f"{n} {t * 1e3:.2f} ms ({t / first:.2f}x)" for n, t in medians.items())
        print(f"T = {tokens}:", ", ".join(cells), flush=True)
    for pipe in pipes.values():
        pipe.send(None)
    print("peak memory:", ", ".join(f"{name} {pipe.recv()} MiB" for name, pipe in pipes.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_site")
    parser.add_argument("--only", choices=["train", "infer"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--layout", default="qwen3", choices=["qwen3", "gpt_oss"])
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    other = options.other_site
    if not (Path(other) / "moekit").is_dir():
        parser.error(f"{other} holds no package named moekit")
    if options.only != "infer":
        print("Forward, backward and an SGD step")
        compare({"other": (other, "train"), "this": (None, "train")}, [512, 2048], options)
    if options.only != "train":
        print("Inference")
        cases = {"packed": (None, "packed"), "borrowed": (None, "borrowed")}
        compare({**cases, "other, packed": (other, "packed")}, [1, 32, 512], options)


if __name__ == "__main__":
    main()
