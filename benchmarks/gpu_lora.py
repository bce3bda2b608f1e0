"""LoRA adapters on a GPU: the case of lora.py, on a model with random weights."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import gpu_reference
import lora
import torch
from gpu_figures import Figure
from gpu_models import CONFIGS, folder_of

from whimbrel import LLM

DEVICE = "cuda"
_TOLERANCE = 0.5  # for the mean difference of logprobs, as in `gpu_reference`


def adapters(bandwidth: float, name: str = "Llama-3.1-8B") -> Iterator[Figure]:
    """Eight adapters of rank 16 over 16 streams, beside an engine with no room for adapters."""
    flags = {"load_format": "dummy", "max_total_tokens": 8192, "max_num_seqs": lora.STREAMS}
    with folder_of(CONFIGS[name]) as folder, tempfile.TemporaryDirectory() as root:
        requests = lora.write_adapters(folder, Path(root), deviation=0.1)
        with (
            LLM(folder, device=DEVICE, **flags) as base,
            LLM(folder, device=DEVICE, enable_lora=True, **flags) as tuned,
        ):
            lora.generate(base, None, 128, 32)  # these compile and record what the others need
            results = lora.generate(tuned, requests, 128, 32, logprobs=0)[0]
            figures = lora.compare(base, tuned, requests, 128, 256, rounds=3)
            unadapted = lora.mean_error(base, results[0])
        torch.cuda.empty_cache()
        with LLM(
            folder, device=gpu_reference.DEVICE, enable_lora=True, max_loras=1, **flags
        ) as llm:
            error = max(lora.mean_error(llm, results[at], requests[at]) for at in (0, -1))
    print(f"{name}, LoRA: logprobs are off by {error:.3f}, and {unadapted:.3f} without the adapter")
    if not error <= _TOLERANCE < unadapted:
        raise gpu_reference.WrongResult("the result is wrong, or the adapter changes too little")
    for phase, (share, ours, theirs) in figures.items():
        yield Figure(
            f"{name} LoRA, {phase}", share, "× base", f"{ours:.0f} and {theirs:.0f} tokens/s"
        )
