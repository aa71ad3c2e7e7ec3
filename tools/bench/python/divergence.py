"""Measures how far a model's predictions move when its experts are rounded.

    python tools/bench/python/divergence.py [int4 int8 Q4_0 ...]

Prints the KL divergence from the model in bf16, over windows of Python's reference manual, which
comes with Python. Q4_0 is ggml's rounding, multiplied in bf16. In place of a format, give a GGUF
file or a saved folder of the same model to measure that as a whole.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit


def round_to_q4_0(matrix: Tensor) -> None:
    blocks = matrix.float().view(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    codes = (blocks / step).nan_to_num().add(8.5).floor().clamp(0, 15)
    matrix.copy_(((codes - 8) * step.half().float()).view_as(matrix))


def load(name: str, weights: str) -> nn.Module:
    if Path(weights).exists():
        return moekit.load_model(weights)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if weights != "Q4_0":
        return moekit.accelerate(model, weights=weights)
    for key, matrices in model.named_parameters():
        for matrix in matrices if ".experts." in key else ():
            round_to_q4_0(matrix)
    return moekit.accelerate(model, weights="bf16")


def divergence(logits: Tensor, reference: Tensor) -> float:
    ours, theirs = (values.float().log_softmax(-1) for values in (logits, reference))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["Q4_0", "int4"])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512, help="in a window")
    options = parser.parse_args()

    text = "\n".join(topics[key] for key in sorted(topics))
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    windows = ids.unfold(0, options.tokens, len(ids) // (options.windows + 1))[: options.windows]
    model = load(options.model, "bf16")
    references = [model(window[None]).logits for window in windows]
    for weights in options.formats:
        model = load(options.model, weights)
        each = torch.tensor(
            [
                divergence(model(window[None]).logits, reference)
                for window, reference in zip(windows, references, strict=True)
            ]
        )
        print(
            f"{weights}: mean {each.mean():.4f}, median {each.median():.4f}, "
            f"worst window {each.max():.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
