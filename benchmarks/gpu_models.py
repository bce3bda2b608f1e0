"""Whole models through `LLM.generate`, with random weights of the real shapes."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from gpu_figures import Figure

from whimbrel import LLM, SamplingParams
from whimbrel.bench.limits import host_bandwidth

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "dtype": "bfloat16",
}
CONFIGS = {
    "Llama-3.1-8B": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128},
    "Llama-3.2-1B": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
    | {"tie_word_embeddings": True},
    "Qwen3-30B-A3B": _LLAMA
    | {"model_type": "qwen3_moe", "vocab_size": 151_936, "max_position_embeddings": 40_960}
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "head_dim": 128}
    | {"num_key_value_heads": 4, "moe_intermediate_size": 768, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8},
}
CONFIGS["EAGLE-3"] = CONFIGS["Llama-3.1-8B"] | {"num_hidden_layers": 1, "draft_vocab_size": 32_000}
_FIRST_TOKEN = """
import sys
from whimbrel import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cuda", load_format="dummy")
llm.generate([1] * 128, SamplingParams(max_tokens=1))
print(flush=True)
"""
_prompts = random.Random(0)


@contextmanager
def folder_of(name: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        yield folder


def load(name: str, quantization: str | None = None, **flags: object) -> LLM:
    with folder_of(name) as folder:
        return LLM(folder, device="cuda", load_format="dummy", quantization=quantization, **flags)


def rate(llm: LLM, requests: int, prompt: int, answer: int, **settings: float) -> float:
    """Output tokens a second, by the clock around `generate`: the prompts' time counts too."""
    prompts = [_prompts.choices(range(100_000), k=prompt) for _ in range(requests)]
    params = SamplingParams(max_tokens=answer, ignore_eos=True, **settings)
    started = time.perf_counter()
    results = llm.generate(prompts, params)
    elapsed = time.perf_counter() - started
    return sum(len(result.outputs[0].token_ids) for result in results) / elapsed


def weights_per_token(name: str) -> tuple[int, int]:
    """In the layers, and in the head."""
    c = CONFIGS[name]
    inner = c.get("num_experts_per_tok", 0) * c.get("moe_intermediate_size", 0)
    attention = 2 * (c["num_attention_heads"] + c["num_key_value_heads"]) * c["head_dim"]
    rows = attention + 3 * (inner or c["intermediate_size"]) + c.get("num_experts", 0)
    return rows * c["hidden_size"] * c["num_hidden_layers"], c["vocab_size"] * c["hidden_size"]


def one_stream(llm: LLM, name: str, form: str, target: float, bandwidth: float) -> Figure:
    rate(llm, 1, 128, 8)  # compiles and records
    value = statistics.median(rate(llm, 1, 128, 512) for _ in range(3))
    layers, head = weights_per_token(name)
    # With --quantization int4, a group of 64 has four more bytes, and the head is int8.
    size = layers * (0.5 + 4 / 64) + head * (1 + 4 / 128) if form == "int4" else 2 * (layers + head)
    beside = f"{value * size / bandwidth:.0%} of the limit, {bandwidth / size:.0f}"
    return Figure(f"{name} {form}, one stream", value, "tokens/s", target, beside)


def llama_8b(bandwidth: float) -> Iterator[Figure]:
    with load("Llama-3.1-8B") as llm:
        yield one_stream(llm, "Llama-3.1-8B", "BF16", 185, bandwidth)
        # The first run compiles and records what each size of batch needs.
        first, value = (rate(llm, 256, 1024, 256) for _ in range(2))
        beside = f"{first:.0f} the time before"
        yield Figure("Llama-3.1-8B BF16, 256 × (1024 + 256)", value, "tokens/s", 5200, beside)


def llama_8b_int4(bandwidth: float) -> Iterator[Figure]:
    with load("Llama-3.1-8B", "int4") as llm:
        yield one_stream(llm, "Llama-3.1-8B", "int4", 450, bandwidth)


def llama_1b(bandwidth: float) -> Iterator[Figure]:
    with load("Llama-3.2-1B") as llm:
        yield one_stream(llm, "Llama-3.2-1B", "BF16", 1050, bandwidth)


def qwen_30b(bandwidth: float) -> Iterator[Figure]:
    with load("Qwen3-30B-A3B") as llm:
        yield one_stream(llm, "Qwen3-30B-A3B", "BF16", 260, bandwidth)


def cpu_experts(bandwidth: float) -> Iterator[Figure]:
    """The limit is the host's: what its threads read in a second, over a token's experts."""
    name, config = "Qwen3-30B-A3B", CONFIGS["Qwen3-30B-A3B"]
    with load(name, "int4", cpu_experts=True, max_total_tokens=32_768) as llm:
        host, title = llm._engine.ops.routed.host, f"{name} int4, CPU experts"
        size = host.packer.nbytes * config["num_experts_per_tok"] / config["num_experts"]
        rate(llm, 1, 1, 8)
        # The host is shared and its bandwidth drifts, so each run has a probe of its own.
        runs = [(host_bandwidth(host), rate(llm, 1, 1, 128)) for _ in range(3)]
        reads, value = sorted(runs, key=lambda run: run[1] / run[0])[1]
        limit = reads / size
        beside = f"{value:.1f} of {limit:.1f} tokens/s; {host.description}, {reads / 1e9:.0f} GB/s"
        yield Figure(f"{title}, one stream", value / limit, "× limit", 0.6, beside)

        value = max(2048 * rate(llm, 1, 2048, 1) for _ in range(2))
        weights = 3 * config["hidden_size"] * config["moe_intermediate_size"]
        weights *= config["num_experts_per_tok"] * config["num_hidden_layers"]
        beside = f"{2 * weights * value / 1e12:.1f} TOP/s of experts, over the whole time"
        yield Figure(f"{title}, prefill", value, "tokens/s", None, beside)
        free, total = torch.cuda.mem_get_info()
        yield Figure(f"{title}, on the GPU", (total - free) / 1e9, "GB", 8, "32,768 cached tokens")


def eagle_cycle(bandwidth: float) -> Iterator[Figure]:
    """A random head is hardly ever right, so this counts cycles and not tokens."""
    tree = {"speculative_steps": 5, "speculative_topk": 4, "speculative_tokens": 8}
    times = []
    with folder_of("EAGLE-3") as head:
        for flags in {}, tree | {"speculative": head, "speculative_adaptive": False}:
            with load("Llama-3.1-8B", max_total_tokens=16_384, **flags) as llm:
                rate(llm, 1, 128, 8, temperature=0)
                before = llm._engine.load().verified
                elapsed = 256 / rate(llm, 1, 128, 256, temperature=0)
                times.append(elapsed / (llm._engine.load().verified - before or 255))
    beside = f"{1e3 * times[1]:.2f} and {1e3 * times[0]:.2f} ms"
    yield Figure(
        "Llama-3.1-8B, an EAGLE-3 cycle (5, 4, 8)", times[1] / times[0], "steps", 1.5, beside
    )


def start_up(bandwidth: float) -> Iterator[Figure]:
    """From starting Python. The first of two launches fills Triton's cache."""
    times = []
    with folder_of("Llama-3.1-8B") as folder:
        for _ in range(2):
            started = time.perf_counter()
            command = [sys.executable, "-c", _FIRST_TOKEN, folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                if not child.stdout.readline():
                    raise RuntimeError("the model did not start")
                times.append(time.perf_counter() - started)
    beside = f"{times[0]:.1f} s the time before"
    yield Figure("Llama-3.1-8B, launch to first token", times[1], "s", 15, beside)
