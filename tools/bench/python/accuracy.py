"""Measures the error of one SwiGLU expert in each integer format, beside ggml's rounding.

    python tools/bench/python/accuracy.py

An error is the root mean square over tokens of the output's relative error against f32. The last
two columns take MXFP4 weights as exact. ggml's types have Q8_0 activations, as on its CPU backend.
To measure AVX2 on a wider CPU, set LD_PRELOAD to the output of //tests/kit:avx2_only.so.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from divergence import round_to_q4_0
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

COLUMNS = ("int8", "Q8_0", "int4", "Q4_0", "mxfp4", "Q8_0 activations")


class Expert(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor

    def output(self, round_input: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
        gate, up = (round_input(self.x) @ self.gate_up.T).chunk(2, -1)
        return round_input(torch.nn.functional.silu(gate) * up) @ self.down.T

    def rounded(self, rounding: Callable[[Tensor], Tensor]) -> "Expert":
        return Expert(self.x, rounding(self.gate_up), rounding(self.down))

    def in_moekit(self, weights: str) -> tuple[Tensor, "Expert"]:
        """The output, and the expert with the values that the format holds."""
        d_model, hidden = self.down.shape
        experts = {"count": 1, "hidden": hidden, "weights": weights}
        layer = moekit.MoELayer({"d_model": d_model, "router": {"top_k": 1}, "experts": experts})
        matrices = {"experts.gate_up": self.gate_up, "experts.down": self.down}
        for name, matrix in matrices.items():
            layer.set_parameter(name, matrix[None].numpy())
        held = (torch.from_numpy(layer.get_parameter(name))[0] for name in matrices)
        return torch.from_numpy(layer(self.x.numpy())), Expert(self.x, *held)


def q8_0(matrix: Tensor) -> Tensor:
    blocks = matrix.reshape(-1, 32)
    step = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / step).nan_to_num().round() * step.half().float()).view_as(matrix)


def q4_0(matrix: Tensor) -> Tensor:
    round_to_q4_0(matrix := matrix.clone())
    return matrix


def error(y: Tensor, right: Tensor) -> Tensor:
    return ((y - right).square().sum(1) / right.square().sum(1)).mean().sqrt()


def errors(expert: Expert) -> Tensor:
    right = expert.output()
    outputs = (
        expert.in_moekit("int8")[0],
        expert.rounded(q8_0).output(q8_0),
        expert.in_moekit("int4")[0],
        expert.rounded(q4_0).output(q8_0),
    )
    y, held = expert.in_moekit("mxfp4")
    of_activations = [error(each, held.output()) for each in (y, held.output(q8_0))]
    return torch.stack([error(each, right) for each in outputs] + of_activations)


def synthetic() -> Iterator[tuple[str, Expert]]:
    x = torch.randn(128, 2048)
    shapes = (1536, 2048), (2048, 768)
    gate_up, down = (torch.randn(shape) * 0.02 for shape in shapes)
    heavy = (torch.distributions.StudentT(4).sample(shape) * 0.02 for shape in shapes)
    gains = torch.ones(2048).index_fill(0, torch.randperm(2048)[:6], 50)
    yield "normal", Expert(x, gate_up, down)
    yield "large channels", Expert(x * gains, gate_up, down)
    yield "large channels, Student's t", Expert(x * gains, *heavy)
    yield "large channels, small weights", Expert(x * gains, gate_up / gains, down)


def of_model(name: str, text: Path) -> list[Expert]:
    """Each MLP of a model like Llama, with its input for the text's first 256 tokens."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    experts: list[Expert] = []

    def keep(mlp: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        gate, up, down = (mlp.get_parameter(f"{n}_proj.weight") for n in ("gate", "up", "down"))
        experts.append(Expert(inputs[0][0], torch.cat([gate, up]), down.detach()))

    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(keep)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model(tokenizer(text.read_text("utf-8"), return_tensors="pt").input_ids[:, :256])
    return experts


def show(label: str, values: Tensor) -> None:
    cells = (f"{name} {value:.2%}" for name, value in zip(COLUMNS, values, strict=True))
    print(f"{label}:", ", ".join(cells), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default="/usr/share/common-licenses/GPL-3")
    options = parser.parse_args()
    torch.manual_seed(0)
    for label, expert in synthetic():
        show(label, errors(expert))
    layers = [errors(expert) for expert in of_model(options.model, options.text)]
    show(f"mean of {len(layers)} MLPs", torch.stack(layers).mean(0))


if __name__ == "__main__":
    main()
