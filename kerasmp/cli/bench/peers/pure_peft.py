"""The LoRA job of `bench/lora.py` by transformers and peft, as a program that needs no Keras."""

import json
import re
import sys
import time
from pathlib import Path

import peft
import torch
import transformers


def main(name: str, samples: int, tokens: int, rank: int, steps: int) -> None:
    imports = _peak()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, fan_in_fan_out=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = peft.get_peft_model(model, config).to(device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    ids, seconds = torch.randint(50_000, (samples, tokens), device=device), []
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "peak": _peak(), "imports": imports}))


def _peak() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
