"""Attention's variants on a CPU, each beside its yardstick.

    python benchmarks/cpu_attention.py [CASE ...]

The query case needs PyTorch. The whisper case also needs transformers, soundfile, the audio extra
and espeak-ng.
"""

import argparse
import io
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cpu import MODELS

from whimbrel import LLM, SamplingParams, kernels
from whimbrel.backends.cpu import CpuBackend
from whimbrel.core.request import Request
from whimbrel.ops.indexer import IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import KeyRanges, LatentFormat, Latents
from whimbrel.ops.tensor import FLOAT8

HEADS, WIDTH = 64, 128
SPEECH = (
    "The whimbrel is a wading bird with a long, curved bill. It breeds on moors in the far north, "
    "and spends the winter on the coasts of Africa and South America. Some of them fly for five "
    "days without landing. They feed on small crabs, which they pull from burrows in the mud. "
    "In spring they gather in large flocks, and leave together in the evening, calling as they go."
)


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def best(*works: Callable[[], object], rounds: int = 7) -> list[float]:
    """The shortest time of each function, over alternating runs."""
    times = [np.inf] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            time.sleep(0.15)  # until the other's threads have stopped spinning
            started = time.perf_counter()
            work()
            times[index] = min(times[index], time.perf_counter() - started)
    return times


def report(work: str, ours: float, theirs: float, peer: str) -> None:
    print(
        f"{work:46}{theirs / ours:6.2f} × {peer} ({1e3 * ours:.2f} and {1e3 * theirs:.2f} ms)",
        flush=True,
    )


def query() -> None:
    import torch

    arrays = np.arange(512), normal(512, HEADS, WIDTH), normal(512, 64), normal(512, HEADS)
    positions, q, table, weights = map(torch.from_numpy, arrays)

    def steps() -> tuple:
        cos, sin = table[positions, None].chunk(2, -1)
        a, b = q[..., 64::2], q[..., 65::2]
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(2)
        x = torch.cat([q[..., :64], rotated.bfloat16().float()], -1)
        scale = (x.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil().exp2()
        return (x / scale[..., None]).to(torch.float8_e4m3fn), weights * scale * 0.1 * 0.1

    ours, theirs = best(lambda: kernels.fused_indexer_q_rope_quant(*arrays, 0.1, 0.1), steps)
    report("indexer queries, 512 × 64 heads", ours, theirs, "PyTorch")


def logits() -> None:
    q, keys, ends = normal(256, HEADS, WIDTH), normal(8192, WIDTH), np.full(256, 8192, np.int32)
    given = (
        (q.astype(FLOAT8), None),
        (keys.astype(FLOAT8), np.ones(8192, np.float32)),
        normal(256, HEADS),
    )
    out = np.empty((256 * HEADS, 8192), np.float32)
    ours, theirs = best(
        lambda: kernels.fp8_fp4_mqa_logits(*given, 0 * ends, ends),
        lambda: np.matmul(q.reshape(-1, WIDTH), keys.T, out=out),
    )
    report("indexer logits, 256 × 8192 × 64 heads", ours, theirs, "NumPy's product")


def sparse() -> None:
    ops, keys = CpuBackend("bfloat16"), 32768
    pages, format = keys // ops.page_size, LatentFormat(512, 64, "bfloat16")
    cache = normal(pages, ops.page_size, 576).astype(ops.dtype)
    shuffled = np.random.default_rng(0).permutation(pages).astype(np.int32)
    ranges = KeyRanges(np.array([keys], np.int32), keys, None, np.zeros(1, np.int32), shuffled)
    parts = (
        normal(pages, ops.page_size, WIDTH).astype(FLOAT8),
        np.ones((pages, ops.page_size, 1), np.float32),
    )
    stored = IndexVectors(*(part.view(np.uint8) for part in parts))
    queries = IndexVectors(normal(1, HEADS, WIDTH).astype(FLOAT8).view(np.uint8), None)
    q, weights = (normal(1, 128, 512), normal(1, 128, 64)), normal(1, HEADS)

    def attend(selects: bool) -> None:
        index = IndexOperands(queries, weights, stored, IndexFormat(WIDTH, "fp8"), ranges)
        chosen = ops.indexer.select(index, 2048) if selects else None
        ops.mla.attend(*q, [Latents(cache, ranges, chosen)], format, 192**-0.5)

    report(
        "sparse decode at 32k tokens", *best(lambda: attend(True), lambda: attend(False)), "dense"
    )


def window() -> None:
    """One layer that is nearly all attention, with a window of 1,024."""
    config = {
        "model_type": "mistral",
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 64,
    }
    config |= {"num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 8}
    config |= {"head_dim": 128, "sliding_window": 1024, "dtype": "bfloat16"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(folder, device="cpu", load_format="dummy", max_num_seqs=2)
    prompts = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (32768, 2048)]
    times = [[step_time(llm, prompt, 32) for prompt in prompts] for _ in range(9)]
    report(
        "a windowed layer's decode at 2,048 tokens",
        *np.min(times, axis=0)[::-1],
        "as fast as at 32k",
    )
    pages = []
    for prompt in prompts:
        with llm._client.paused() as engine:
            engine.add(Request(-1, prompt, SamplingParams(max_tokens=9, ignore_eos=True)))
            while not engine.step():
                pass
            pages.append(engine._scheduler.groups[1].pool.in_use)
            engine.cancel(-1)
    print(f"{'the pages that it holds':46}{pages[0]} at 32k, {pages[1]} at 2,048")


def fp8_cache() -> None:
    prompt = np.random.default_rng(0).integers(40_000, size=4096).tolist()
    flags = {"device": "cpu", "quantization": "int4", "max_total_tokens": 8192}
    with (
        LLM(MODELS["1.7b"], **flags) as plain,
        LLM(MODELS["1.7b"], kv_cache_dtype="fp8", **flags) as narrow,
    ):
        times = [[step_time(llm, prompt, 16) for llm in (narrow, plain)] for _ in range(5)]
        sizes = [
            sum(cache.storage.bytes().size for cache in caches_of(llm)) for llm in (narrow, plain)
        ]
    report("1.7B decode after 4096, FP8 cache", *np.min(times, axis=0), "BF16")
    print(f"{'its cache':46}{sizes[0] / sizes[1]:6.2f} × BF16's bytes")


def caches_of(llm: LLM) -> list:
    return [block._mixer._cache for block in llm._engine._runner.model._blocks]


def step_time(llm: LLM, prompt: list[int], steps: int) -> float:
    (result,) = llm.generate(
        prompt, SamplingParams(max_tokens=1 + steps, ignore_eos=True), use_tqdm=False
    )
    return (result.metrics.finished_time - result.metrics.first_token_time) / steps


def whisper() -> None:
    import soundfile
    import torch
    import transformers

    from whimbrel.media.sound import RATE, read_sound

    name, data = "openai/whisper-base", io.BytesIO()
    spoken = read_sound(subprocess.check_output(["espeak-ng", "-s", "120", "--stdout", SPEECH]))
    samples = np.resize(spoken, 30 * RATE)
    soundfile.write(data, samples, RATE, format="WAV")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    extract, counts = transformers.WhisperFeatureExtractor(), {}

    def theirs() -> None:
        features = extract(samples, sampling_rate=RATE, return_tensors="pt")
        tokens = model.generate(**features, language="en", return_timestamps=True)
        counts["transformers"] = tokens.shape[1]

    def ours() -> None:
        segments = llm.transcribe(data.getvalue(), language="en").segments
        counts["ours"] = sum(len(segment.tokens) for segment in segments)

    with LLM(name, device="cpu", quantization="int8", prefix_cache=False) as llm:
        report("whisper-base int8, 30 s of speech", *best(ours, theirs, rounds=3), "transformers")
    print(f"tokens: {counts}")


def main() -> None:
    cases = {each.__name__: each for each in (query, logits, sparse, window, fp8_cache, whisper)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    for case in parser.parse_args().cases or cases:
        cases[case]()


if __name__ == "__main__":
    main()
