"""Writes the golden cases; ../cases/README.md describes them."""

from __future__ import annotations

import argparse
import dataclasses
import re
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from checkpoints import (
    decisive_tokens,
    evaluate,
    find_layer,
    randomise,
    reload,
    save_full_model,
    small_config,
    write_stripped,
)
from families import FAMILIES, VARIANTS, Variant
from quantized import QUANTIZED, Quantized
from safetensors.torch import save_file

# The families whose less common options no usual case has.
ALTERNATE = [
    "aria",
    "cohere2_moe",
    "dbrx",
    "deepseek_v2",
    "deepseek_v3",
    "glm5_next",
    "gpt_oss",
    "hunyuan_v1_moe",
    "hy_v4",
    "kolibri1",
    "lfm2_moe",
    "llama4",
    "nemotron_h",
    "qwen3_5_moe",
    "qwen3_vl_moe",
    "switch_transformers",
]


def make_case(
    name: str, v: Variant, seed: int, out: Path, quantized: Quantized | None = None
) -> None:
    family = FAMILIES[name]
    if quantized:
        v = dataclasses.replace(v, **quantized.changes)
    torch.manual_seed(zlib.crc32(f"{name}/{seed}".encode()))
    model_class = getattr(transformers, family.model)
    config = small_config(model_class.config_class, family, v)
    model = model_class._from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    layer = find_layer(model, family, v)
    randomise(layer, family, v)
    x, ids = decisive_tokens(layer, family, v)
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        full = Path(scratch)
        save_full_model(model, family, v, v.alternate and zlib.crc32(name.encode()) % 2 == 0, full)
        write_stripped(full, family, v, out)
        if quantized:
            quantized.apply(out, full)
        # The answer is that of the files as transformers loads them.
        layer = find_layer(reload(model_class, full), family, v)
        case = evaluate(layer, family, v, x, ids, torch.randn_like(x))
    save_file(case, out / "case.safetensors", {"layer": str(v.layer)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "cases")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to write")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    cases = {name: (name, "usual", None) for name in FAMILIES}
    cases |= {f"{name}-alternate": (name, "alternate", None) for name in ALTERNATE}
    cases |= {f"{q.family}-{label}": (q.family, "quantized", q) for label, q in QUANTIZED.items()}
    for case, (name, variant, quantized) in cases.items():
        if re.search(args.only, case):
            make_case(name, VARIANTS[variant], args.seed, args.out / case, quantized)
            print(case, flush=True)


if __name__ == "__main__":
    main()
