"""Two CPU ranks, against one rank or another layout.

    python benchmarks/scaling.py [CASE ...]

The overlap case needs Linux's `unshare`, `ip` and `tc`. It slows down the loopback of a network
namespace of its own, so nothing else on the machine is touched.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from cpu import MODELS

from whimbrel import LLM
from whimbrel.bench.model import Timer

# Four of DeepSeek-V2-Lite's layers, with a small vocabulary.
LATENT = {"model_type": "deepseek_v2", "dtype": "bfloat16", "vocab_size": 1024}
LATENT |= {"hidden_size": 2048, "intermediate_size": 10_944, "num_hidden_layers": 4}
LATENT |= {"num_attention_heads": 16, "q_lora_rank": None, "max_position_embeddings": 163_840}
LATENT |= {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}


def latent_model(**flags: object) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LATENT))
        return LLM(folder, device="cpu", load_format="dummy", quantization="int4", tp=2, **flags)


def compare(title: str, llms: list[LLM], work: Callable[[Timer], float], rounds: int = 9) -> None:
    """The ratio of the first speed to the second: the median of alternating rounds."""
    rates = [[work(Timer(llm)) for llm in llms] for _ in range(rounds)]
    ratio = statistics.median(first / second for first, second in rates)
    first, second = map(statistics.median, zip(*rates, strict=True))
    print(f"{title:50}{ratio:5.2f}x  ({first:.1f} and {second:.1f} tokens/s)", flush=True)


def resident_megabytes(pid: int | str) -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1e3


def tensor() -> None:
    flags = {"device": "cpu", "quantization": "int4", "max_total_tokens": 4096}
    flags["weight_cache"] = False  # mapped weights would not count as a rank's own memory
    with (
        LLM(MODELS["1.7b"], tp=2, threads=1, **flags) as two,
        LLM(MODELS["1.7b"], threads=2, **flags) as one,
    ):
        share, whole = (llm._engine.ops.packer.nbytes / 1e6 for llm in (two, one))
        second = resident_megabytes(two._engine._processes.processes[0].pid)
        print(f"a rank's weights: {share:.0f} of {whole:.0f} MB; its process has {second:.0f} MB")
        compare("1.7B int4, 2 ranks over 1: prefill", [two, one], lambda t: t.prefill(512))
        compare("1.7B int4, 2 ranks over 1: decode", [two, one], lambda t: t.decode(1, 1, 16), 31)


def cache() -> None:
    tokens = []
    for replicas in 2, 1:
        with latent_model(dp=replicas) as llm:
            tokens.append(llm._engine.load().pages_total * llm._engine.capacity.page_size)
    title = "latent cache, --dp 2 over --tp 2"
    print(f"{title:50}{tokens[0] / tokens[1]:5.2f}x  ({tokens[0]} and {tokens[1]} tokens)")


def overlap() -> None:
    namespace = ["unshare", "--map-root-user", "--net"]
    subprocess.run([*namespace, sys.executable, __file__, "--in-namespace"], check=True)


def overlap_in_namespace() -> None:
    def limit(bytes_a_second: float) -> None:
        shape = ["rate", f"{bytes_a_second:.0f}bps", "burst", "8kb", "limit", "32mb"]
        subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", "tbf", *shape], check=True)

    def sent() -> int:
        return int(re.findall(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])

    def seconds(work: Callable[[Timer], float]) -> float:
        return statistics.median(1 / work(Timer(plain)) for _ in range(3))

    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "8000"], check=True)
    flags = {"dp": 2, "ep": 2, "max_total_tokens": 8192}
    with latent_model(two_batch_overlap=True, **flags) as split, latent_model(**flags) as plain:
        for title, tokens, work in (
            ("prefill of 2 × 256", 512, lambda timer: timer.prefill(256, 2)),
            ("decode, 2 × 64 streams", 128 * 4, lambda timer: timer.decode(128, 1, 3)),
        ):
            limit(10**11)
            compare(f"overlap, {title}, fast link", [split, plain], work, 3)
            before, computing = sent(), seconds(work)
            rate = (sent() - before) / (3 * tokens * computing)
            for _ in range(2):  # until a step takes twice as long
                limit(rate)
                rate *= seconds(work) / computing - 1
            limit(rate)
            slowed = f"{rate / 1e6:.0f} MB/s, {seconds(work) / computing:.2f}x as long"
            compare(f"the same at {slowed}", [split, plain], work, 5)


def main() -> None:
    cases = {each.__name__: each for each in (tensor, cache, overlap)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_namespace:
        return overlap_in_namespace()
    for case in options.cases or cases:
        cases[case]()
    return None


if __name__ == "__main__":
    main()
