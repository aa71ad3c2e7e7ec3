"""Writes adamw_fixture.json: 100 steps of torch.optim.AdamW, for adamw_test.cc.

Run it from anywhere, with PyTorch installed. The test computes the same initial weights and
gradients, which are exact in f32.
"""

import json
from pathlib import Path

import torch

SHAPE = (3, 2, 19)
STEPS = 100
CASES = {
    "defaults": ({}, None),
    "clipped": (
        {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1},
        5.0,
    ),
}


def pattern(salt: int) -> torch.Tensor:
    index = torch.arange(torch.Size(SHAPE).numel())
    return (((index * 37 + salt * salt * 11 + index * salt) % 101 - 50) / 64).reshape(SHAPE)


def gradient(step: int) -> torch.Tensor:
    """Expert 1 gets no token after step 20, and expert 2 never does."""
    values = pattern(step) * (4 if step % 3 == 0 else 1)
    values[1 if step > 20 else 2 :] = 0
    return values


def train(options: dict, max_norm: float | None) -> list[float]:
    weights = torch.nn.Parameter(pattern(0))
    optimizer = torch.optim.AdamW([weights], **options)
    for step in range(1, STEPS + 1):
        weights.grad = gradient(step)
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_([weights], max_norm)
        optimizer.step()
    return [float(f"{value:.9g}") for value in weights.flatten().tolist()]


def main() -> None:
    fixture = {"torch": torch.__version__} | {name: train(*case) for name, case in CASES.items()}
    Path(__file__).with_name("adamw_fixture.json").write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
