"""Times every command and Python entry point once, as a user meets it: from a cold start.

The shapes are odd on purpose. Files come from the page cache, and are written to $TMPDIR.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

import moekit
import moekit.torch


class Size(NamedTuple):
    d_model: int
    hidden: int
    experts: int
    top_k: int
    tokens: int
    text_bytes: int

    @property
    def config(self) -> dict[str, Any]:
        return {
            "d_model": self.d_model,
            "router": {"type": "sigmoid_aux_free", "top_k": self.top_k},
            "experts": {"count": self.experts, "hidden": self.hidden},
        }

    def input(self) -> Any:
        return np.random.default_rng(0).standard_normal((self.tokens, self.d_model), np.float32)


SIZES = {"small": Size(96, 40, 6, 2, 7, 5_000), "large": Size(1200, 440, 56, 5, 3000, 200_000_000)}


@contextmanager
def timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - start) * 1e3:10.1f} ms  {name}", flush=True)


def time_commands(size: Size, model: Path) -> None:
    Path("layer.json").write_text(json.dumps(size.config))
    Path("text").write_bytes(os.urandom(size.text_bytes))
    save_file({"input": size.input(), "grad_output": size.input()}, "in")
    for command in (
        "list",
        "inspect MODEL",
        "run --model MODEL",
        "run --config layer.json --input in --output out",
        "run --config layer.json --input in --output out --weights int4",
        "quantize MODEL --weights int8 --output out",
        "quantize MODEL --weights int4 --output out",
        f"bench --config layer.json --tokens {size.tokens}",
        "train --text text --steps 100",
        "train --text text --steps 3 --config layer.json --layers 1 --save run",
        "train --resume run --steps 4",
        "compare --text text --steps 20 --seeds 1 --report out",
    ):
        arguments = [model if word == "MODEL" else word for word in command.split()]
        with timed(f"moe {command}"):
            subprocess.run(
                [Path(sys.executable).parent / "moe", *arguments], check=True, capture_output=True
            )


def time_layer(size: Size, model: Path) -> None:
    x = size.input()
    with timed("import moekit"):
        subprocess.run([sys.executable, "-c", "import moekit"], check=True)
    with timed("from_pretrained"):
        moekit.MoELayer.from_pretrained(model)
    for weights in ("int8", "int4", "mxfp4", "fp8", "bf16", "f32"):
        config = size.config
        config["experts"]["weights"] = weights
        with timed(f"MoELayer, {weights}"):
            layer = moekit.MoELayer(config)
        with timed(f"get_parameter, {weights}"):
            values = layer.get_parameter("experts.gate_up")
        with timed(f"set_parameter, {weights}"):
            layer.set_parameter("experts.gate_up", values)
        layer.configure_training(frozen="experts")
        with timed(f"forward, {weights}"):
            layer(x, training=True)
        with timed(f"backward to the input, {weights}"):
            layer.backward(x)
    layer.configure_training(frozen=())
    calls: dict[str, Callable[[], object]] = {
        "route": lambda: layer.route(x),
        "forward and backward": lambda: layer.backward(layer(x, training=True)),
        "gradient": lambda: layer.gradient("experts.gate_up"),
        "step": layer.step,
        "save": lambda: layer.save("out"),
        "load": lambda: moekit.MoELayer.load("out"),
        "save_checkpoint": lambda: layer.save_checkpoint("out"),
        "load_checkpoint": lambda: moekit.MoELayer.load_checkpoint("out"),
    }
    for name, call in calls.items():
        with timed(name):
            call()


def time_torch(size: Size, model: Path) -> None:
    x = torch.from_numpy(size.input())
    with timed("MoE"):
        module = moekit.torch.MoE(size.config)
    for which in ("first", "second"):
        with timed(f"MoE, {which} forward and backward"):
            module(x).sum().backward()
    with timed("update_routers"):
        moekit.torch.update_routers(module)
    with timed("to_layer"):
        layer = module.to_layer()
    with timed("MoE from a layer"):
        moekit.torch.MoE(layer)
    for weights in ("bf16", "int4"):
        whole = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        with timed(f"accelerate, {weights}"):
            moekit.accelerate(whole, weights)
        with timed(f"state_dict, {weights}"):
            whole.state_dict()
    with timed("expert_load"):
        moekit.expert_load(whole)


PARTS = {"commands": time_commands, "layer": time_layer, "torch": time_torch}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("model", type=lambda path: Path(path).resolve(), help="a model's folder")
    parser.add_argument("--only", choices=PARTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for part in [options.only] if options.only else PARTS:
            PARTS[part](SIZES[options.size], options.model)
