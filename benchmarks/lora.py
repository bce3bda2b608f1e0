"""The throughput that eight LoRA adapters of rank 16 leave to 16 streams, on a CPU.

    python benchmarks/lora.py [MODEL] [--quantization int4]

The adapters are random, and change every linear layer of a Llama. The base model runs in an engine
of its own, which has no room for adapters. An answer is checked against the PyTorch back end.
gpu.py has the same case for a GPU.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from whimbrel import LLM, LoRARequest, RequestOutput, SamplingParams
from whimbrel.checkpoint import open_config

ADAPTERS, RANK, STREAMS = 8, 16, 16
_prompts = random.Random(0)


def write_adapters(model: str, root: Path, deviation: float) -> list[LoRARequest]:
    """One adapter for each stream, of `ADAPTERS` in all. `deviation` is that of B's values."""
    config = open_config(model).config
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{x}_proj": (hidden if x in "qo" else keys, hidden) for x in "qkvo"}
    shapes |= {f"mlp.{x}_proj": (inner, hidden) for x in ("gate", "up")}
    shapes["mlp.down_proj"] = hidden, inner
    settings = {"r": RANK, "lora_alpha": RANK}
    requests = []
    for index in range(ADAPTERS):
        normal, tensors = np.random.default_rng(index).standard_normal, {}
        for layer in range(config["num_hidden_layers"]):
            for module, (rows, columns) in shapes.items():
                name = f"base_model.model.model.layers.{layer}.{module}"
                tensors[f"{name}.lora_A.weight"] = 0.02 * normal((RANK, columns), np.float32)
                tensors[f"{name}.lora_B.weight"] = deviation * normal((rows, RANK), np.float32)
        (folder := root / str(index)).mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        requests.append(LoRARequest(str(index), index + 1, folder))
    return requests * (STREAMS // ADAPTERS)


def generate(
    llm: LLM, requests: list[LoRARequest] | None, prompt: int, answer: int, **settings: int
) -> tuple[list[RequestOutput], float]:
    """Answer `STREAMS` new prompts greedily. Return the results and the seconds."""
    prompts = [_prompts.choices(range(100, 30_000), k=prompt) for _ in range(STREAMS)]
    params = SamplingParams(max_tokens=answer, ignore_eos=True, temperature=0, **settings)
    started = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=requests)
    return results, time.perf_counter() - started


def compare(
    base: LLM, tuned: LLM, requests: list[LoRARequest], prompt: int, answer: int, rounds: int
) -> dict[str, tuple[float, float, float]]:
    """For each phase, the share of the throughput that is kept, and tokens/s with and without."""

    def rates(llm: LLM, own: list[LoRARequest] | None) -> dict[str, float]:
        first, whole = (generate(llm, own, prompt, length)[1] for length in (1, answer))
        return {
            "decode": STREAMS * (answer - 1) / (whole - first),
            "prefill": STREAMS * prompt / first,
            f"{STREAMS} × ({prompt} + {answer})": STREAMS * answer / whole,
        }

    runs = [(rates(tuned, requests), rates(base, None)) for _ in range(rounds)]
    return {
        phase: sorted((a[phase] / b[phase], a[phase], b[phase]) for a, b in runs)[rounds // 2]
        for phase in runs[0][0]
    }


def mean_error(llm: LLM, result: RequestOutput, request: LoRARequest | None = None) -> float:
    """How far `llm`'s logprobs for an answer are from those that came with it."""
    answer, params = result.outputs[0], SamplingParams(max_tokens=1, prompt_logprobs=0)
    text = result.prompt_token_ids + answer.token_ids
    (scored,) = llm.generate(text, params, use_tqdm=False, lora_request=request)
    rows = scored.prompt_logprobs[len(result.prompt_token_ids) :]
    return statistics.mean(
        abs(ours[token].logprob - theirs[token].logprob)
        for token, ours, theirs in zip(answer.token_ids, answer.logprobs, rows, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    flags = {"device": "cpu", "quantization": options.quantization, "max_total_tokens": 2048}
    flags["calibrate"] = False  # or the PyTorch back end would have other weights
    with tempfile.TemporaryDirectory() as root:
        requests = write_adapters(options.model, Path(root), deviation=0.5)
        with LLM(options.model, **flags) as base:
            with LLM(options.model, enable_lora=True, **flags) as tuned:
                generate(base, None, 4, 4)
                sample = generate(tuned, requests, 4, 12, logprobs=0)[0][-1]
                figures = compare(base, tuned, requests, 16, 32, options.rounds)
            unadapted = mean_error(base, sample)
        flags |= {"device": "torch:cpu", "enable_lora": True, "max_loras": 1}
        with LLM(options.model, **flags) as plain:
            error = mean_error(plain, sample, requests[-1])
    print(f"logprobs are off by {error:.2f}, and {unadapted:.2f} without the adapter")
    if not error < unadapted / 3:
        raise SystemExit("the result is wrong")
    for phase, (share, ours, theirs) in figures.items():
        print(f"{phase:16}{share:6.0%}  {ours:.0f} and {theirs:.0f} tokens/s")


if __name__ == "__main__":
    main()
