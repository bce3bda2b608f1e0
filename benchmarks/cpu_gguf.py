"""The memory and speed of each GGUF type, beside llama.cpp and ik_llama.cpp on the same file.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python benchmarks/cpu_gguf.py [TYPE ...] [--ik FOLDER]

A file is SmolLM2-1.7B with every matrix in the one type, from llama.cpp's quantiser. That is slow
for IQ1 to IQ3, makes no such file in FP4, and ruins a model that was not trained to be ternary. So
those types get a sample: the first layers and the tied head, with each matrix's first rows
repeated. Logprobs are checked against llama.cpp's. Each engine keeps its best run.
"""

import argparse
import ctypes
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from cpu import MODELS
from cpu_engines import IkLlamaCpp, LlamaCpp, Whimbrel, Work
from cpu_files import CACHE, add_tensor, export, gguf_file

from whimbrel import LLM, SamplingParams
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.gguf.blocks import LAYOUTS
from whimbrel.checkpoint.gguf.lattices import LATTICES
from whimbrel.checkpoint.hub import locate
from whimbrel.core.host import usable_cores

MODEL = MODELS["1.7b"]
TYPES = [kind.name for kind in (*LAYOUTS, *LATTICES)]
SAMPLED = [*(kind.name for kind in LATTICES), "TQ2_0", "MXFP4", "NVFP4"]
SAMPLE_LAYERS, SAMPLE_ROWS = 6, 64
WITH_IK = ("Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
WORK = Work("prefill", 1, 256, 0), Work("decode", 1, 16, 48)
# For the median difference, over the logprobs' spread; unrelated ones would give about 1. A mean
# would not do: after a prompt's first token, llama.cpp's K types are up to 7 from a float32 run.
TOLERANCE = 0.15
Q2_K_TOLERANCE = 0.3  # there llama.cpp is that far from a float32 run, four times as far as we are


def quantize(values: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    """Quantise with llama.cpp's own code, all inputs being equally important."""
    values = np.ascontiguousarray(values, np.float32)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(values.shape[1], np.float32)
    call = llama_cpp.llama_cpp._lib.ggml_quantize_chunk
    call.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    call(kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, importance.ctypes.data)
    return blocks


def add_repeated(kind: str, writer: gguf.GGUFWriter, name: str, values: np.ndarray) -> None:
    if values.ndim == 1:
        add_tensor(writer, name, values)
        return
    stored, saved = gguf.GGMLQuantizationType[kind], CACHE / "rows" / f"{kind}-{name}.npy"
    if not saved.exists():
        saved.parent.mkdir(parents=True, exist_ok=True)
        np.save(saved, quantize(values[:SAMPLE_ROWS], stored))
    writer.add_tensor(name, np.tile(np.load(saved), (len(values) // SAMPLE_ROWS, 1)), None, stored)


def file_of(kind: str) -> Path:
    if kind not in SAMPLED:
        return gguf_file(MODEL, kind.lower())
    if not (path := CACHE / f"sample-{kind}.gguf").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        export(FolderCheckpoint(locate(MODEL)), draft, partial(add_repeated, kind), SAMPLE_LAYERS)
        draft.rename(path)
    return path


def check(llm: LLM, peer: LlamaCpp, tolerance: float) -> float:
    """Compare the logprobs of a prompt and a reply, and return their relative difference."""
    prompt = np.random.default_rng(0).integers(40_000, size=40).tolist()
    params = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
    (result,) = llm.generate([prompt], params, use_tqdm=False)
    tokens = [*prompt, *result.outputs[0].token_ids]
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    ours = [row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)]
    logits = peer.logits(tokens[:-1])
    theirs = logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)
    difference = float(np.median(np.abs(ours - theirs)) / theirs.std())
    if not difference < tolerance:
        raise RuntimeError(f"logprobs differ from llama.cpp's by {difference:.2f} of their spread")
    return difference


def measure(kind: str, options: argparse.Namespace) -> list[str]:
    """The cells of one row of the table."""
    path = file_of(kind)
    ours = Whimbrel(str(path), None, options.threads)
    peers = [LlamaCpp(path, flags, options) for flags in LlamaCpp.FLAGS]
    engines = [ours, *peers]
    if options.ik and kind in WITH_IK:
        engines += [IkLlamaCpp(path, flags, options) for flags in IkLlamaCpp.FLAGS]
    difference = check(ours.llm, peers[0], Q2_K_TOLERANCE if kind == "Q2_K" else TOLERANCE)
    cells = [kind, f"{ours.llm._engine.ops.packer.nbytes / path.stat().st_size:.2f}"]
    for work in WORK:
        runs = [[engine.time(work) for engine in engines] for _ in range(options.runs)]
        rate, *others = np.max(runs, axis=0)
        llama, ik = max(others[: len(peers)]), others[len(peers) :]
        cells += [f"{rate:,.0f}", f"{rate / llama:.2f}", f"{rate / max(ik):.2f}" if ik else ""]
    ours.llm.close()
    for peer in peers:
        peer.close()
    return [*cells, f"{difference:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE", help=f"default: {' '.join(TYPES)}")
    parser.add_argument("--ik", type=Path, help="the folder that holds ik_llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.types) - set(TYPES):
        parser.error(f"no such type: {', '.join(sorted(unknown))}")
    peers = "× llama.cpp | × ik_llama.cpp"
    print(f"| Type | Memory ÷ file | Prefill | {peers} | Decode | {peers} | Difference |")
    for kind in options.types or TYPES:
        print(f"| {' | '.join(measure(kind, options))} |", flush=True)


if __name__ == "__main__":
    main()
