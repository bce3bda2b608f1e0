"""Whimbrel beside llama.cpp and ik_llama.cpp: the same weights, threads and minute.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python benchmarks/cpu.py 360m:int4 granite:q4_k_m [--ik FOLDER] [--json FILE]

A case is MODEL:FORMAT. The engines and the limit's probe take turns, and each keeps its best run.
"""

import argparse
import json
import sys
from pathlib import Path

from cpu_engines import IkLlamaCpp, LlamaCpp, Whimbrel, Work
from cpu_files import gguf_file

from whimbrel.bench.limits import speed_limits
from whimbrel.core.host import usable_cores

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# The peers' file for each of our formats. With q4_0 and q4_k_m, Whimbrel runs that file too.
# awq is a folder as it is stored, with a 16-bit head; awq+int8 rounds that head as int4 does.
FILES = {"int4": "q4_0", "int8": "q8_0", "bf16": "bf16", "q4_0": "q4_0", "q4_k_m": "q4_k_m"}
FILES |= {"awq": "q4_0", "awq+int8": "q4_0"}
WORK = {
    "prefill": Work("prefill of 512", 1, 512, 0),
    "decode": Work("decode, 1 stream", 1, 32, 64),
    "batch": Work("decode, 16 streams", 16, 128, 32),
    "long": Work("decode after 4096", 1, 4096, 32),
}


def whimbrel_source(name: str, form: str, awq: Path | None) -> tuple[str, str | None]:
    """The checkpoint that Whimbrel opens for a case, and its `quantization`."""
    if form.startswith("awq"):
        if awq is None:
            sys.exit(f"the format {form} needs --awq")
        return str(awq), form.partition("+")[2] or None
    if form.startswith("q4"):
        return str(gguf_file(MODELS[name], form)), None
    return MODELS[name], None if form == "bf16" else form


def run_case(case: str, options: argparse.Namespace) -> list[dict]:
    name, _, form = case.partition(":")
    ours = Whimbrel(*whimbrel_source(name, form, options.awq), options.threads)
    path = gguf_file(MODELS[name], FILES[form])
    engines = [ours, LlamaCpp(path, options.threads)]
    if options.ik:
        engines.append(IkLlamaCpp(options.ik, path, options.threads))

    rows = []
    for key in options.work or [key for key in WORK if key != "long" or name == "360m"]:
        work = WORK[key]
        shape = work.streams if work.steps else work.prompt, work.streams
        runs, probes = [], []
        for _ in range(options.runs):  # on a shared machine the limits drift too
            probes.append(speed_limits(ours.llm))
            runs.append([engine.time(work) for engine in engines])
        rates = {
            e.name: max(each) for e, each in zip(engines, zip(*runs, strict=True), strict=True)
        }
        limits = max(probes, key=lambda probe, shape=shape: probe.tokens_per_second(*shape))
        limit = limits.tokens_per_second(*shape)
        rows.append({"case": case, "work": work.title, **rates, "limit": limit})
        rows[-1] |= {"isa": ours.llm._engine.ops.isa, "bandwidth": limits.bandwidth}
        rate = rates.pop(ours.name)
        peers = "".join(
            f"  {peer} {each:7.1f} ({rate / each:.2f}x)" for peer, each in rates.items()
        )
        print(
            f"{case:15}{work.title:19}{rate:7.1f} ({rate / limit:4.0%} of limit){peers}", flush=True
        )
    ours.llm.close()
    return rows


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
