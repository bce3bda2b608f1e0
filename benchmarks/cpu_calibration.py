"""What calibrated int4 costs in launch time, memory and speed, beside plain rounding.

    python benchmarks/cpu_calibration.py 1.7b [--rounds 5] [--awq FOLDER]

Plain rounding runs without the weight cache. The cache is an empty folder at the start. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from cpu import MODELS

from whimbrel import LLM
from whimbrel.bench.limits import speed_limits
from whimbrel.bench.model import Timer
from whimbrel.checkpoint.hub import locate

PROMPT = "Why do some birds migrate?"


class Launch(NamedTuple):
    seconds: float  # until the first token
    peak: float  # MB
    answer: bytes


def launch(folder: str, *flags: str) -> Launch:
    command = [sys.executable, "-m", "whimbrel", "generate", folder, PROMPT, "--max-tokens=8"]
    command += ["--device=cpu", "--temperature=0", "--quantization=int4", *flags]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        first, seconds = process.stdout.read(1), time.perf_counter() - start
        answer = first + process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return Launch(seconds, usage.ru_maxrss * 1024 / 1e6, answer)


def report_launches(folder: str) -> None:
    plain = min(launch(folder, "--no-calibrate", "--no-weight-cache") for _ in range(2))
    first, *later = (launch(folder) for _ in range(6))
    if {each.answer for each in later} != {first.answer}:
        raise RuntimeError("the cached weights give another answer")
    for name, each in {"plain": plain, "first": first, "later": sorted(later)[2]}.items():
        print(f"{name} launch: {each.seconds:.2f} s, with a peak of {each.peak:.0f} MB")


def report_speed(folder: str, rounds: int) -> None:
    flags = {"device": "cpu", "quantization": "int4", "max_total_tokens": 2048}
    with (
        LLM(folder, **flags, calibrate=False, weight_cache=False) as plain,
        LLM(folder, **flags) as calibrated,
    ):
        works = {"prefill": lambda it: it.prefill(512), "decode": lambda it: it.decode(1, 8, 24)}
        for name, work in works.items():
            rates = [[work(Timer(llm)) for llm in (plain, calibrated)] for _ in range(rounds)]
            theirs, ours = map(max, zip(*rates, strict=True))
            print(f"{name}: {ours:.1f} tokens/s, {ours / theirs:.3f} of plain")


def report_awq(folder: str, awq: str, rounds: int) -> None:
    flags = {"device": "cpu", "max_total_tokens": 2048}
    with LLM(folder, **flags, quantization="int4") as calibrated, LLM(awq, **flags) as stored:
        sizes = {
            llm: sum(product.nbytes for product in speed_limits(llm).products)
            for llm in (calibrated, stored)
        }
        rates = [
            [sizes[llm] * Timer(llm).decode(1, 32, 64) for llm in sizes] for _ in range(rounds)
        ]
    ours, theirs = map(max, zip(*rates, strict=True))
    print(f"AWQ's decode reads {theirs / 1e9:.1f} GB/s, {theirs / ours:.3f} of int4's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--awq", help="the model as an AWQ folder, to compare its decode")
    options = parser.parse_args()
    folder = str(locate(MODELS[options.model]))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["WHIMBREL_WEIGHT_CACHE"] = cache
        report_launches(folder)
        report_speed(folder, options.rounds)
        if options.awq:
            report_awq(folder, options.awq, options.rounds)


if __name__ == "__main__":
    main()
