"""Embeds texts of mixed length, beside sentence-transformers and ONNX Runtime in the same run.

    pip install sentence-transformers onnxruntime onnx
    python benchmarks/cpu_embeddings.py [--texts N] [--threads N]

Every engine goes from strings to normalised vectors with all-MiniLM-L6-v2. The peers get their
texts sorted by length, so that they pad little. Each engine's settings are tried once, and its
fastest then takes turns with the others. Vectors are checked against float32 sentence-transformers.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from whimbrel import LLM
from whimbrel.core.host import usable_cores

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WORDS = 4, 180  # in a text, spread evenly on a logarithmic scale
ROUNDS, TRIAL_TEXTS = 3, 96
LEAST_COSINE = 0.9  # below this an engine is broken, not just rounded

Embed = Callable[[list[str]], np.ndarray]
Settings = Iterator[tuple[str, Embed]]


def mixed_texts(count: int) -> list[str]:
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(*np.log(WORDS), count)).astype(int)
    starts = rng.integers(0, len(words) - WORDS[1], count)
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def whimbrel(threads: int, **flags: str) -> Settings:
    llm = LLM(MODEL, device="cpu", threads=threads, **flags)

    def embed(texts: list[str]) -> np.ndarray:
        return np.stack([it.outputs.vector for it in llm.embed(texts, use_tqdm=False)])

    yield "its defaults", embed


def sentence_transformers(dtype: torch.dtype) -> Settings:
    model = SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": dtype})
    for size in 8, 16, 32:
        yield f"batches of {size}", partial(model.encode, batch_size=size)


def onnx_runtime(threads: int, folder: Path) -> Settings:
    """Try the published int8 file, and one quantised after ONNX Runtime's own fusions for BERT."""
    fused = optimize_model(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), "bert", 12, 384)
    fused.save_model_to_file(str(folder / "fused.onnx"))
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(folder / "fused.onnx", folder / "int8.onnx", extra_options=types)
    published = hf_hub_download(ONNX_MODEL, "onnx/model_quantized.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    for name, path in ("published", published), ("fused", str(folder / "int8.onnx")):
        for workers in sorted({1, threads}):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads // workers
            session = onnxruntime.InferenceSession(path, options)
            for size in 1, 4, 16:
                embed = partial(onnx_embed, session, tokenizer, workers, size)
                yield f"{name}, batches of {size}, {workers} at once", embed


def onnx_embed(
    session: onnxruntime.InferenceSession,
    tokenizer: Tokenizer,
    workers: int,
    size: int,
    texts: list[str],
) -> np.ndarray:
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([-len(row) for row in rows])
    sums = np.empty((len(texts), 384), np.float32)

    def run(batch: np.ndarray) -> None:
        ids = np.zeros((len(batch), len(rows[batch[0]])), np.int64)
        for padded, index in zip(ids, batch, strict=True):
            padded[: len(rows[index])] = rows[index]
        mask = np.minimum(ids, 1)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums[batch] = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(run, np.split(order, range(size, len(order), size))))
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def timed(embed: Embed, texts: list[str]) -> tuple[float, np.ndarray]:
    time.sleep(0.05)  # until the threads of the engine before have stopped spinning
    started = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - started, vectors


def fastest(settings: Settings, texts: list[str]) -> tuple[str, Embed]:
    tried = list(settings)
    for _, embed in tried:
        embed(texts[:2])
    return min(tried, key=lambda each: timed(each[1], texts[:TRIAL_TEXTS])[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--texts", type=int, default=200)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    texts, threads = mixed_texts(options.texts), options.threads
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        engines = {
            "Whimbrel, int8": whimbrel(threads, quantization="int8"),
            "Whimbrel, bfloat16": whimbrel(threads, dtype="bfloat16"),
            "Whimbrel, float32": whimbrel(threads, dtype="float32"),
            "sentence-transformers, float32": sentence_transformers(torch.float32),
            "sentence-transformers, bfloat16": sentence_transformers(torch.bfloat16),
            "ONNX Runtime, int8": onnx_runtime(threads, Path(folder)),
        }
        best = {name: fastest(settings, texts) for name, settings in engines.items()}
    rounds = [{name: timed(it, texts) for name, (_, it) in best.items()} for _ in range(ROUNDS)]
    times = [min(each[name][0] for each in rounds) for name in best]

    expected = rounds[0]["sentence-transformers, float32"][1]
    print(f"{len(texts)} texts, {threads} threads")
    print(f"{'':32}{'texts/s':>8}{'time':>7}{'least cosine':>14}  settings")
    for (name, (settings, _)), taken in zip(best.items(), times, strict=True):
        vectors = rounds[0][name][1].astype(np.float64)
        cosine = ((vectors * expected).sum(axis=1) / np.linalg.norm(vectors, axis=1)).min()
        rate, ratio = len(texts) / taken, taken / times[0]
        print(f"{name:32}{rate:8.0f}{ratio:6.2f}×{cosine:14.6f}  {settings}")
        if not cosine >= LEAST_COSINE:
            raise SystemExit(f"{name} gives wrong vectors")


if __name__ == "__main__":
    main()
