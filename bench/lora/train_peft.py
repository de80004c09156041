"""Times PEFT's LoRA step on one of timm's ViTs, on the CPU, and prints one line of JSON.

peak_bytes is how far the process's resident memory grew, so it leaves out the interpreter and the libraries.
"""

import argparse
import json
import resource
import time

import timm
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional


def most_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("batch", "micro-batch", "size", "classes", "rank", "warmup", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()

    # The first adapter and the first optimiser import much, which is no cost of training.
    get_peft_model(torch.nn.Sequential(torch.nn.Linear(2, 2)), LoraConfig(target_modules=["0"]))
    torch.optim.SGD([torch.zeros(1)])
    idle_bytes = most_resident_bytes()

    config = LoraConfig(
        r=options.rank, lora_alpha=options.rank, target_modules=["attn.qkv", "attn.proj"], modules_to_save=["head"]
    )
    model = get_peft_model(timm.create_model(options.model, num_classes=options.classes, img_size=options.size), config)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-3, fused=True)
    images = torch.randn(options.batch, 3, options.size, options.size)
    labels = torch.randint(options.classes, (options.batch,))

    def seconds_for(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            for some, theirs in zip(images.split(options.micro_batch), labels.split(options.micro_batch), strict=True):
                (functional.cross_entropy(model(some), theirs, reduction="sum") / options.batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - start

    seconds_for(options.warmup)
    seconds = seconds_for(options.steps) / options.steps
    print(json.dumps({"step_seconds": seconds, "peak_bytes": most_resident_bytes() - idle_bytes}))


if __name__ == "__main__":
    main()
