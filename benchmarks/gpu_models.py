"""Whole models through `LLM.generate`, with random weights of the real shapes.

Before a load is timed, it runs once with logprobs, which also compiles and records what it needs.
No figure is reported until those have been compared with the reference's.
"""

import gc
import json
import os
import pickle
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
from gpu_reference import WrongResult, check_model

from whimbrel import LLM, SamplingParams
from whimbrel.bench.limits import host_bandwidth
from whimbrel.frontend.results import RequestOutput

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
    "Qwen3.5-35B-A3B": _LLAMA
    | {"model_type": "qwen3_5_moe_text", "vocab_size": 248_320, "partial_rotary_factor": 0.25}
    | {"hidden_size": 2048, "num_hidden_layers": 40, "full_attention_interval": 4}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
    | {"linear_num_value_heads": 32, "linear_value_head_dim": 128}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"num_experts": 256, "num_experts_per_tok": 8},
}
CONFIGS["gpt-oss-20b"] = (
    _LLAMA
    | {"model_type": "gpt_oss", "vocab_size": 201_088, "rope_theta": 150_000.0}
    | {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24}
    | {"num_attention_heads": 64, "head_dim": 64, "num_local_experts": 32}
    | {"quantization_config": {"quant_method": "mxfp4"}}
)
CONFIGS["two layers of gpt-oss-20b"] = CONFIGS["gpt-oss-20b"] | {"num_hidden_layers": 2}
CONFIGS["EAGLE-3"] = CONFIGS["Llama-3.1-8B"] | {"num_hidden_layers": 1, "draft_vocab_size": 32_000}
_FIRST_TOKEN = """
import pickle, sys, time
from whimbrel import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cuda", load_format="dummy")
params = SamplingParams(max_tokens=1, logprobs=0, temperature=0)
results = llm.generate([*range(128)], params, use_tqdm=False)
pickle.dump(results, sys.stdout.buffer)
sys.stdout.flush()
started = time.perf_counter()
with llm._frontend.client.paused() as engine:  # this spoils the cache, which is not used again
    engine.warm_up()
pickle.dump(time.perf_counter() - started, sys.stdout.buffer)
"""
_prompts = random.Random(0)


@contextmanager
def folder_of(config: dict) -> Iterator[str]:
    """A model's folder with no weights, for `load_format="dummy"`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


class Run:
    """A loaded model, and the results that it must have got right."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.samples: list[RequestOutput] = []

    def warm_up(self, requests: int, prompt: int, answer: int) -> None:
        """Run a load greedily, since a wrong model is furthest off on its likeliest tokens."""
        results = self._generate(requests, prompt, answer, logprobs=0, temperature=0)[0]
        self.samples += [results[index] for index in {0, requests - 1}]

    def rate(self, requests: int, prompt: int, answer: int, **settings: float) -> float:
        """Output tokens a second, by the clock around `generate`: the prompts' time counts too."""
        results, seconds = self._generate(requests, prompt, answer, **settings)
        return sum(len(result.outputs[0].token_ids) for result in results) / seconds

    def scores_alike(self, sample: RequestOutput) -> list[bool]:
        """For each token of an answer, whether scoring the text gives its logprob bit for bit."""
        answer, params = sample.outputs[0], SamplingParams(max_tokens=1, prompt_logprobs=0)
        text = sample.prompt_token_ids + answer.token_ids
        rows = self.llm.generate(text, params, use_tqdm=False)[0].prompt_logprobs
        triples = zip(answer.token_ids, answer.logprobs, rows[-len(answer.logprobs) :], strict=True)
        return [sampled[id].logprob == scored[id].logprob for id, sampled, scored in triples]

    def _generate(
        self, requests: int, prompt: int, answer: int, **settings: float
    ) -> tuple[list[RequestOutput], float]:
        prompts = [_prompts.choices(range(100_000), k=prompt) for _ in range(requests)]
        params = SamplingParams(max_tokens=answer, ignore_eos=True, **settings)
        started = time.perf_counter()
        return self.llm.generate(prompts, params, use_tqdm=False), time.perf_counter() - started


@contextmanager
def checked(name: str, quantization: str | None = None, **flags: object) -> Iterator[Run]:
    """Load a model for a block, and check its samples at the end, once it has left the GPU."""
    with folder_of(CONFIGS[name]) as folder:
        options = {"device": "cuda", "load_format": "dummy", "quantization": quantization}
        with LLM(folder, **options, **flags) as llm:
            yield (run := Run(llm))
        torch.cuda.empty_cache()
        error = check_model(folder, quantization, run.samples)
        gc.collect()
        print(f"{name}, {quantization or 'BF16'}: logprobs are off by {error:.3f} on average")


def weights_per_token(name: str) -> tuple[int, int]:
    """The number of weights that a token reads in the layers, and in the head."""
    c = CONFIGS[name]
    inner = c.get("num_experts_per_tok", 0) * c.get("moe_intermediate_size", 0)
    inner += c.get("shared_expert_intermediate_size", 0)
    mixer = 2 * (c["num_attention_heads"] + c["num_key_value_heads"]) * c["head_dim"]
    if interval := c.get("full_attention_interval"):  # the mean of gated attention and DeltaNet
        keys, values = (
            c[f"linear_num_{x}_heads"] * c[f"linear_{x}_head_dim"] for x in ("key", "value")
        )
        gated = mixer + c["num_attention_heads"] * c["head_dim"]
        mixer = (gated + (interval - 1) * (2 * keys + 3 * values)) // interval
    rows = mixer + 3 * (inner or c["intermediate_size"]) + c.get("num_experts", 0)
    return rows * c["hidden_size"] * c["num_hidden_layers"], c["vocab_size"] * c["hidden_size"]


def throughput(
    name: str, quantization: str | None, bandwidth: float, *, under_load: bool = False
) -> Iterator[Figure]:
    """One stream, and 256 at once. In FP8 the cache is FP8 too."""
    cache = {"kv_cache_dtype": "fp8"} if quantization == "fp8" else {}
    with checked(name, quantization, **cache) as run:
        run.warm_up(1, 128, 64)
        alone = statistics.median(run.rate(1, 128, 512) for _ in range(3))
        if under_load:
            run.warm_up(256, 1024, 256)
            together = run.rate(256, 1024, 256)
    # A weight's bytes, with its share of the scales. Under int4 the head is int8.
    sizes = {None: (2, 2), "fp8": (1 + 4 / 128,) * 2, "int4": (0.5 + 4 / 64, 1 + 4 / 128)}
    pairs = zip(weights_per_token(name), sizes[quantization], strict=True)
    limit, title = bandwidth / sum(a * b for a, b in pairs), f"{name} {quantization or 'BF16'}"
    beside = f"{alone / limit:.0%} of the limit, {limit:.0f}"
    yield Figure(f"{title}, one stream", alone, "tokens/s", beside)
    if under_load:
        yield Figure(f"{title}, 256 × (1024 + 256)", together, "tokens/s")


def gpt_oss(bandwidth: float) -> Iterator[Figure]:
    """The load for which TensorRT-LLM publishes a figure, with as many streams as a graph holds.

    The check takes one layer of each kind. All 24 random ones amplify rounding until even a CPU's
    logprobs in BF16 and in float16 are 1.7 apart, which would hide a fault.
    """
    flags = {"kv_cache_dtype": "fp8", "max_num_seqs": 512}
    with checked("two layers of gpt-oss-20b", **flags) as run:
        run.warm_up(512, 1000, 96)
    with (
        folder_of(CONFIGS["gpt-oss-20b"]) as folder,
        LLM(folder, device="cuda", load_format="dummy", **flags) as llm,
    ):
        (run := Run(llm)).warm_up(512, 1000, 32)
        rate = run.rate(512, 1000, 1000)
    yield Figure("gpt-oss-20b MXFP4, 512 × (1000 + 1000)", rate, "tokens/s")


def deterministic(name: str, quantization: str | None, bandwidth: float) -> Iterator[Figure]:
    """What the flag costs, and whether answers in a crowd have the bits of scoring them alone."""
    rates = []
    for flag in False, True:
        with checked(name, quantization, deterministic=flag) as run:
            run.warm_up(256, 1024, 64)
            run.warm_up(1, 128, 8)
            rates.append((run.rate(256, 1024, 256), run.rate(1, 128, 256)))
            alike = [same for sample in run.samples for same in run.scores_alike(sample)]
        if flag and not all(alike):
            raise WrongResult(f"only {sum(alike)} of {len(alike)} logprobs have the same bits")
    title = f"{name} {quantization or 'BF16'}, deterministic"
    for work, usual, ours in zip(("256 streams", "one stream"), *rates, strict=True):
        beside = f"{ours:.0f} and {usual:.0f} tokens/s; {len(alike)} logprobs have the same bits"
        yield Figure(f"{title}, {work}", ours / usual, "× default", beside)


def cpu_experts(bandwidth: float) -> Iterator[Figure]:
    """Experts on the host, beside the limit that the host's memory bandwidth sets."""
    name, config = "Qwen3-30B-A3B", CONFIGS["Qwen3-30B-A3B"]
    with checked(name, "int4", cpu_experts=True, max_total_tokens=32_768) as run:
        host, title = run.llm._engine.ops.moe.host, f"{name} int4, CPU experts"
        size = host.packer.nbytes * config["num_experts_per_tok"] / config["num_experts"]
        run.warm_up(1, 512, 32)
        # The host is shared and its bandwidth drifts, so each run has a probe of its own.
        runs = [(host_bandwidth(host), run.rate(1, 1, 128)) for _ in range(3)]
        prefill = max(2048 * run.rate(1, 2048, 1) for _ in range(2))
        free, total = torch.cuda.mem_get_info()
    reads, value = sorted(runs, key=lambda run: run[1] / run[0])[1]
    limit = reads / size
    beside = f"{value:.1f} of {limit:.1f} tokens/s; {host.description}, {reads / 1e9:.0f} GB/s"
    yield Figure(f"{title}, one stream", value / limit, "× limit", beside)
    weights = 3 * config["hidden_size"] * config["moe_intermediate_size"]
    weights *= config["num_experts_per_tok"] * config["num_hidden_layers"]
    beside = f"{2 * weights * prefill / 1e12:.1f} TOP/s of experts, over the whole time"
    yield Figure(f"{title}, prefill", prefill, "tokens/s", beside)
    yield Figure(f"{title}, on the GPU", (total - free) / 1e9, "GB", "32,768 cached tokens")


def start_up(bandwidth: float) -> Iterator[Figure]:
    """From starting Python to a first token, with Triton's cache empty and then filled."""
    with folder_of(CONFIGS["Llama-3.1-8B"]) as folder, tempfile.TemporaryDirectory() as cache:
        times, environment = [], os.environ | {"TRITON_CACHE_DIR": cache}
        for _ in range(2):
            started = time.perf_counter()
            command = [sys.executable, "-c", _FIRST_TOKEN, folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
                results = pickle.load(child.stdout)
                first_token = time.perf_counter() - started
                times.append((first_token, pickle.load(child.stdout)))
        check_model(folder, None, results)
    for launch, (seconds, more) in zip(("first ever", "kernels cached"), times, strict=True):
        beside = f"a server's warm-up takes {more:.1f} s more"
        yield Figure(f"Llama-3.1-8B, first token, {launch}", seconds, "s", beside)
