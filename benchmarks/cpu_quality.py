"""What int4 loses, beside llama.cpp's 4-bit files as they are published.

    python benchmarks/cpu_quality.py TEXT 1.7b granite [--imatrix OTHER_TEXT] [--json FILE]

Each figure compares predictions of the text's first 2,048 tokens with those of float32.
llama.cpp runs its own files. `llama-quantize` and `llama-imatrix` must be on the PATH.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from cpu import MODELS
from cpu_engines import LlamaCpp
from cpu_files import gguf_file

from whimbrel import LLM
from whimbrel.bench.divergence import TOP_TOKENS, Predictions, divergence, top_agreement
from whimbrel.core.host import usable_cores

WINDOW, WINDOWS = 512, 4
MIXES = ("Q4_K_M", "IQ4_XS")


def predict(llm: LLM, windows: list[list[int]]) -> Predictions:
    return Predictions.join([Predictions.of(llm, window, TOP_TOKENS) for window in windows])


def peer_predict(peer: LlamaCpp, window: list[int]) -> Predictions:
    logits = peer.logits(window)[:-1]
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, dtype=np.float64, keepdims=True)
    top = np.argsort(-logits, axis=1)[:, :TOP_TOKENS]
    came = logprobs[np.arange(len(logits)), window[1:]]
    return Predictions(came, top, np.take_along_axis(logprobs, top, axis=1))


def peer_files(model: str, imatrix_text: Path | None) -> Iterator[tuple[str, Path]]:
    """Each mix's name and file. A file lasts until the next is made."""

    def run(*command: object) -> None:
        subprocess.run([str(word) for word in command], check=True, capture_output=True)

    source = gguf_file(model, "bf16")
    with tempfile.TemporaryDirectory() as folder:
        imatrix, target = Path(folder, "imatrix.gguf"), Path(folder, "model.gguf")
        if imatrix_text:
            run("llama-imatrix", "-m", source, "-f", imatrix_text, "-o", imatrix, "--no-ppl")
        for mix in MIXES:
            run("llama-quantize", *["--imatrix", imatrix] * bool(imatrix_text), source, target, mix)
            yield mix, target


def compare(name: str, options: argparse.Namespace) -> Iterator[dict]:
    flags = {"device": "cpu", "max_total_tokens": 2 * WINDOW, "threads": options.threads}
    with LLM(MODELS[name], dtype="float32", **flags) as llm:
        tokens = llm.tokenize(options.text.read_text(), add_special_tokens=False)
        windows = np.reshape(tokens[: WINDOW * WINDOWS], (WINDOWS, WINDOW)).tolist()
        reference = predict(llm, windows)

    def row(form: str, size: int, predictions: Predictions) -> dict:
        kl, agreement = divergence(reference, predictions), top_agreement(reference, predictions)
        ratio = predictions.perplexity / reference.perplexity
        print(
            f"{name:9}{form:12}{size / 1e6:6.0f} MB, KL {kl:.4f}, top-1 agreement {agreement:.1%},"
            f" perplexity {ratio:.3f} of float32's",
            flush=True,
        )
        return {"model": name, "format": form, "bytes": size, "kl": kl}

    for form, calibrate in ("int4", True), ("int4, plain", False):
        with LLM(MODELS[name], quantization="int4", calibrate=calibrate, **flags) as llm:
            yield row(form, llm._engine.ops.packer.nbytes, predict(llm, windows))
    for mix, path in peer_files(MODELS[name], options.imatrix):
        with closing(LlamaCpp(path, LlamaCpp.FLAGS[0], options)) as peer:
            predictions = Predictions.join([peer_predict(peer, window) for window in windows])
        yield row(mix, path.stat().st_size, predictions)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--imatrix", type=Path, help="a text for llama.cpp's importance matrix")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    rows = [row for name in options.models for row in compare(name, options)]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
