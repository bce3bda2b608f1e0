"""Whimbrel beside llama.cpp and ik_llama.cpp: the same weights, threads and minute.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python benchmarks/cpu.py 360m:int4 granite:q4_k_m [--ik FOLDER] [--json FILE]

A case is MODEL:FORMAT. The engines and the limit's probe take turns, and each keeps its best run.
For each work, a peer runs the file and flags that won a trial. Trials are kept in trials.json,
beside the files in ~/.cache/whimbrel-benchmarks: delete it after updating a peer.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

from cpu_engines import IkLlamaCpp, LlamaCpp, Whimbrel, Work
from cpu_files import CACHE, gguf_file
from cpu_random import SHAPES

from whimbrel.bench.limits import speed_limits
from whimbrel.core.host import usable_cores

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "qwen3.5": "Qwen3.5-2B",  # these two have random weights
    "qwen3.5-moe": "Qwen3.5-35B-A3B-tenth",
}
# The peers' files for each of our formats. With q4_0 and q4_k_m, Whimbrel runs the file too.
# awq is a folder as it is stored, with a 16-bit head; awq+int8 rounds that head as int4 does.
FILES = dict.fromkeys(("int4", "awq", "awq+int8"), ("q4_0", "q4_k", "iq4_xs"))
FILES |= {"int8": ("q8_0",), "bf16": ("bf16",), "q4_0": ("q4_0",), "q4_k_m": ("q4_k_m",)}
TRIALS = CACHE / "trials.json"
WORK = {
    "prefill": Work("prefill of 512", 1, 512, 0),
    "decode": Work("decode, 1 stream", 1, 32, 64),
    "batch": Work("decode, 16 streams", 16, 128, 32),
    "long": Work("decode after 4096", 1, 4096, 32),
}

Peer = type[LlamaCpp | IkLlamaCpp]
Choice = tuple[Path, str]  # a peer's file and flags


def whimbrel_source(name: str, form: str, awq: Path | None) -> tuple[str, str | None]:
    """The checkpoint that Whimbrel opens for a case, and its `quantization`."""
    if form.startswith("awq"):
        if awq is None:
            sys.exit(f"the format {form} needs --awq")
        return str(awq), form.partition("+")[2] or None
    if form.startswith("q4"):
        return str(gguf_file(MODELS[name], form)), None
    source = str(gguf_file(MODELS[name], "bf16")) if MODELS[name] in SHAPES else MODELS[name]
    return source, None if form == "bf16" else form


def fastest(peer: Peer, files: list[Path], work: Work, options: argparse.Namespace) -> Choice:
    """The file and flags with which a peer does `work` best, by a short trial of each."""
    kept = json.loads(TRIALS.read_text()) if TRIALS.exists() else {}
    short = work._replace(prompt=16, steps=8) if work.streams > 1 else work
    short = short._replace(steps=min(short.steps, 16))

    def trial(choice: Choice) -> float:
        key = " | ".join(map(str, (peer.name, *choice, work.title, options.threads)))
        if key not in kept:
            with closing(peer(*choice, options)) as engine:
                kept[key] = engine.time(short)
            TRIALS.write_text(json.dumps(kept, indent=1))
        return kept[key]

    return max(product(files, peer.FLAGS), key=trial)


def measure(
    ours: Whimbrel, peers: list[Peer], files: list[Path], work: Work, options: argparse.Namespace
) -> dict:
    choices = {peer: fastest(peer, files, work, options) for peer in peers}
    runs, probes = [], []
    with ExitStack() as stack:
        engines = [stack.enter_context(closing(peer(*choices[peer], options))) for peer in peers]
        for _ in range(options.runs):  # on a shared machine the limits drift too
            probes.append(speed_limits(ours.llm))
            runs.append({engine.name: engine.time(work) for engine in (ours, *engines)})
    shape = work.streams if work.steps else work.prompt, work.streams
    limits = max(probes, key=lambda probe: probe.tokens_per_second(*shape))
    return {name: max(run[name] for run in runs) for name in runs[0]} | {
        "limit": limits.tokens_per_second(*shape),
        "isa": ours.llm._engine.ops.isa,
        "bandwidth": limits.bandwidth,
        "choices": {peer.name: f"{path.name} {flags}" for peer, (path, flags) in choices.items()},
    }


def run_case(case: str, options: argparse.Namespace) -> Iterator[dict]:
    name, _, form = case.partition(":")
    files = [gguf_file(MODELS[name], kind) for kind in FILES[form]]
    source = whimbrel_source(name, form, options.awq)
    if MODELS[name] in SHAPES:  # only plain rounding finds the peer's very weights
        plain = Whimbrel(*source, options.threads, calibrate=False, weight_cache=False)
        with plain.llm, closing(LlamaCpp(files[0], LlamaCpp.FLAGS[0], options)) as peer:
            plain.check(peer)
    ours = Whimbrel(*source, options.threads)
    with ours.llm:
        for key in options.work or [key for key in WORK if key != "long" or name == "360m"]:
            work = WORK[key]
            # ik_llama.cpp's program aborts on 16 streams of Qwen3.5.
            has_ik = options.ik and not (MODELS[name] in SHAPES and work.streams > 1)
            peers = [LlamaCpp, IkLlamaCpp] if has_ik else [LlamaCpp]
            row = {"case": case, "work": work.title} | measure(ours, peers, files, work, options)
            rate = row[ours.name]
            print(f"{case:17}{row['work']:19}{rate:7.1f} ({rate / row['limit']:4.0%} of limit)")
            for peer, choice in row["choices"].items():
                print(
                    f"{peer:>34}  {row[peer]:7.1f} ({rate / row[peer]:.2f}x) {choice}", flush=True
                )
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cases = [f"{model}:{form}" for model in MODELS for form in FILES]
    hint = f"MODEL is one of {', '.join(MODELS)}; FORMAT one of {', '.join(FILES)}"
    parser.add_argument("cases", nargs="+", choices=cases, metavar="MODEL:FORMAT", help=hint)
    parser.add_argument("--ik", type=Path, help="the folder that holds ik_llama.cpp's programs")
    parser.add_argument("--awq", type=Path, help="the model as an AWQ folder, for the awq formats")
    parser.add_argument("--work", nargs="+", choices=WORK)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    print("tokens per second; the limit counts weights only", file=sys.stderr)
    rows = [row for case in options.cases for row in run_case(case, options)]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
