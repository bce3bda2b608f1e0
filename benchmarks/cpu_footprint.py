"""Start-up time, peak memory, and speed beside a busy process, each against its yardstick.

    python benchmarks/cpu_footprint.py 360m:int4 granite:q4_0 [--awq FOLDER]

Cases are those of `cpu.py`. A peak is that of a first launch, with the KV cache in use.
Linux only.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from cpu import FILES, MODELS, whimbrel_source
from cpu_files import gguf_file

from whimbrel import LLM
from whimbrel.bench.model import Timer

PROMPT = "Why do some birds migrate?"
PEER_LAUNCH = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], verbose=False)
model.create_chat_completion([{"role": "user", "content": sys.argv[2]}], max_tokens=1)
print("token", flush=True)
"""
MEMORY = """
import json, re, sys
from whimbrel import LLM, SamplingParams
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
llm = LLM(sys.argv[1], device="cpu", quantization=sys.argv[2] or None, weight_cache=False)
loading = peak()
params = SamplingParams(max_tokens=64, ignore_eos=True)
llm.generate([list(range(100, 612))], params, use_tqdm=False)
alone = peak()
each = [SamplingParams(max_tokens=1 + n // 2, ignore_eos=True) for n in range(64)]
llm.generate([[n] for n in range(64)], each, use_tqdm=False)
print(json.dumps([llm._engine.ops.packer.nbytes, loading, alone, peak()]))
"""


def seconds_to_first_byte(command: list[str]) -> float:
    """The median of five launches, after one that fills the caches."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            first = process.stdout.read(1)
            times.append(time.perf_counter() - start)
            process.stdout.read()
        if process.returncode or not first:
            raise RuntimeError(f"{command} failed")
    return statistics.median(times[1:])


def report_launch(source: str, quantization: str | None, peer_file: Path) -> None:
    command = [sys.executable, "-m", "whimbrel", "generate", source, PROMPT, "--max-tokens", "1"]
    command += ["--device", "cpu", "--temperature", "0"]
    ours = seconds_to_first_byte(
        command + (["--quantization", quantization] if quantization else [])
    )
    peer = seconds_to_first_byte([sys.executable, "-c", PEER_LAUNCH, str(peer_file), PROMPT])
    print(f"  launch to first token: {ours:.2f} s; llama.cpp on a ready-made file: {peer:.2f} s")


def report_memory(source: str, quantization: str | None) -> None:
    command = [sys.executable, "-c", MEMORY, source, quantization or ""]
    packed, *peaks = (size / 1e6 for size in json.loads(subprocess.check_output(command)))
    print(f"  packed weights: {packed:.0f} MB")
    phases = "loading", "after 512 + 64 tokens", "after 64 requests of different lengths"
    for phase, peak in zip(phases, peaks, strict=True):
        print(f"  peak {phase}: {peak:.0f} MB = 1.25 x weights {peak - 1.25 * packed:+.0f} MB")


def report_contention(source: str, quantization: str | None) -> None:
    with LLM(source, device="cpu", quantization=quantization) as llm:

        def rate() -> float:
            return statistics.median(Timer(llm).decode(1, 32, 64) for _ in range(3))

        quiet = rate()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                crowded = rate()
            finally:
                rival.kill()
    print(f"  decode beside a busy process: {crowded:.1f} tokens/s, {crowded / quiet:.0%} of quiet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases = [f"{model}:{form}" for model in MODELS for form in FILES]
    parser.add_argument("cases", nargs="+", choices=cases, metavar="MODEL:FORMAT")
    parser.add_argument("--awq", type=Path, help="the model as an AWQ folder, for the awq formats")
    parser.add_argument("--memory-only", action="store_true")
    options = parser.parse_args()
    for case in options.cases:
        print(case)
        name, _, form = case.partition(":")
        source = whimbrel_source(name, form, options.awq)
        report_memory(*source)
        if not options.memory_only:
            report_launch(*source, gguf_file(MODELS[name], FILES[form][0]))
            report_contention(*source)


if __name__ == "__main__":
    main()
