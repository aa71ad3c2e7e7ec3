"""Times a step of LoRA fine-tuning: forward, backward and AdamW. Run each side by itself."""

import argparse
import resource
import statistics
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import moekit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "experts", help="eager or grouped_mm for stock PEFT, or a format of moekit's"
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dense")
    parser.add_argument("--memory")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=256, help="in sequences of up to 512")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="after one that is not counted")
    parser.add_argument("--checkpointing", action="store_true")
    options = parser.parse_args()
    if options.experts in ("eager", "grouped_mm"):
        given = {"experts_implementation": options.experts, "dtype": options.dtype}
        model = AutoModelForCausalLM.from_pretrained(options.model, **given)
    else:
        given = {"memory": options.memory, "dtype": options.dtype}
        model = moekit.load_model(options.model, options.experts, options.dense, **given)
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=options.rank, target_modules=[], target_parameters=targets)
    model = get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    times: list[float] = []
    for _ in range(options.steps + 1):
        ids = torch.randint(model.config.vocab_size, (options.tokens,))
        ids, start = ids.view(-1, min(512, options.tokens)), time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{statistics.median(times[1:] or times):.2f} s a step, peak {peak:.2f} GiB")


if __name__ == "__main__":
    main()
