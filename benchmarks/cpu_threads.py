"""How int4 models, and products beside PyTorch's, scale with the threads of a large CPU.

    python benchmarks/cpu_threads.py [products Llama-3.1-8B Qwen3-30B-A3B] [--threads 1,2,4,8,16]

A model has random weights, and a quarter of its layers and of its vocabulary, so that each part
keeps its share of a step. It must give the same logprobs, bit for bit, with every count of threads.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gpu_models import CONFIGS, folder_of

from whimbrel import LLM, SamplingParams
from whimbrel.backends.cpu import CpuBackend
from whimbrel.bench.model import measure
from whimbrel.core.host import usable_cores
from whimbrel.ops.weights import Dense

CASES = "products", "Llama-3.1-8B", "Qwen3-30B-A3B"
TOKENS, ROWS, COLUMNS = 512, 14_336, 4096  # a prompt through Llama-3.1-8B's up projection
TOLERANCE = 0.03  # of the results' norm; int8 is off by about half of that
REST = 0.3  # seconds, in which one engine's threads stop spinning before the other is timed

Product = Callable[[], np.ndarray | torch.Tensor]


def our_products(x: torch.Tensor, weight: torch.Tensor, threads: int) -> dict[str, list[Product]]:
    """The time includes rounding float32 inputs, which PyTorch is given already rounded."""
    linear = CpuBackend("bfloat16", threads).linear
    schemes = {"BF16": None, "int8": "int8"}
    packed = {k: linear.pack([Dense(weight.numpy())], quantization=v) for k, v in schemes.items()}
    return {name: [partial(linear.linear, x.numpy(), matrix)] for name, matrix in packed.items()}


def torch_products(x: torch.Tensor, weight: torch.Tensor) -> dict[str, list[Product]]:
    """PyTorch's plain ops, and those over weights that oneDNN has packed, as its compiler uses."""
    x16, weight16 = x.bfloat16(), weight.bfloat16()
    packed16 = torch.ops.mkldnn._reorder_linear_weight(weight16, len(x))
    step, steps = float(x.abs().max()) / 127, weight.abs().amax(1) / 127
    x8, weight8 = (x / step).round(), (weight / steps[:, None]).round().to(torch.int8)
    packed8 = torch.ops.onednn.qlinear_prepack(weight8, x.shape)
    inputs = (x8 + 128).to(torch.uint8), step, 128
    matrix = packed8, steps, torch.zeros(len(weight), dtype=torch.int64), None
    return {
        "BF16": [
            partial(torch.nn.functional.linear, x16, weight16),
            partial(torch.ops.mkldnn._linear_pointwise, x16, packed16, None, "none", [], ""),
        ],
        "int8": [
            partial(
                torch.ops.onednn.qlinear_pointwise,
                *(*inputs, *matrix, 1.0, 0, torch.float32, "none", [], ""),
            )
        ],
    }


def rate(product: Product, expected: torch.Tensor) -> float:
    """Check a product, and return its best of five runs in TOP/s."""
    time.sleep(REST)
    error = float((torch.as_tensor(product()).float() - expected).norm() / expected.norm())
    assert error < TOLERANCE, f"{product} is off by {error:.1%}"
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        product()
        seconds.append(time.perf_counter() - start)
    return 2 * TOKENS * ROWS * COLUMNS / min(seconds) / 1e12


def report_products(counts: list[int]) -> None:
    torch.manual_seed(0)
    x, weight = torch.randn(TOKENS, COLUMNS), torch.randn(ROWS, COLUMNS)
    expected = x @ weight.T
    for threads in counts:
        torch.set_num_threads(threads)
        engines = our_products(x, weight, threads), torch_products(x, weight)
        for name in engines[0]:
            ours, theirs = (max(rate(it, expected) for it in each[name]) for each in engines)
            figures = f"{ours:6.2f} TOP/s, {ours / theirs:.2f}x PyTorch's {theirs:.2f}"
            print(f"{'products':14}{threads:3} threads  {name:24}{figures}", flush=True)


def report_model(name: str, counts: list[int]) -> None:
    config = CONFIGS[name] | {
        key: CONFIGS[name][key] // 4 for key in ("num_hidden_layers", "vocab_size")
    }
    flags = {"load_format": "dummy", "quantization": "int4", "max_total_tokens": 4096}
    params, answers = SamplingParams(max_tokens=4, temperature=0, logprobs=5), []
    with folder_of(config) as folder:
        for threads in counts:
            with LLM(folder, device="cpu", threads=threads, **flags) as llm:
                (result,) = llm.generate([[*range(100)]], params, use_tqdm=False)
                answers.append(result.outputs[0].logprobs)
                assert answers[-1] == answers[0], f"{threads} threads give other logprobs"
                for it in measure(llm):
                    speed = it.tokens_per_second
                    figures = f"{speed:8.1f} tokens/s, {speed / it.limit:.0%} of the limit"
                    print(f"{name:14}{threads:3} threads  {it.work:22}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    parser.add_argument(
        "--threads",
        type=lambda text: [*map(int, text.split(","))],
        default=[2**power for power in range(usable_cores().bit_length())],
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    for case in options.cases:
        if case == "products":
            report_products(options.threads)
        else:
            report_model(case, options.threads)


if __name__ == "__main__":
    main()
