"""Whimbrel on one GPU, beside cuBLAS, cuDNN and the memory's bandwidth in the same run.

    python benchmarks/gpu.py [CASE ...] [--json FILE]

With no case, all run. Each checks its result against a reference before it reports a time.
Some cases need the peers that gpu_deepseek.py and gpu_recurrent.py name.
"""

import argparse
import gc
import json
import traceback
from dataclasses import asdict
from functools import partial
from pathlib import Path

import gpu_deepseek
import gpu_flashinfer
import gpu_kernels
import gpu_lora
import gpu_models
import gpu_pytorch
import gpu_recurrent
import gpu_rollouts
import gpu_speculation
import gpu_tiers
import torch
import triton

from whimbrel.backends.cuda.probe import memory_bandwidth

CASES = {
    "prefill-attention": gpu_kernels.prefill_attention,
    "fp8-prefill-attention": gpu_kernels.fp8_prefill_attention,
    "decode-attention": gpu_kernels.decode_attention,
    "int4-linear": gpu_kernels.int4_linear,
    "fp8-linear": gpu_kernels.fp8_linear,
    "fp8-deep-gemm": gpu_kernels.fp8_beside_deep_gemm,
    "fp8-experts": gpu_kernels.fp8_experts,
    "flashinfer": gpu_flashinfer.side_by_side,
    "dense-logits": gpu_deepseek.dense_logits,
    "paged-logits": gpu_deepseek.paged_logits,
    "latent-decode": gpu_deepseek.latent_decode,
    "sparse-attention": gpu_deepseek.sparse_attention,
    "delta-rule": gpu_recurrent.delta_rule,
    "speculation": gpu_speculation.cycles,
    "lora": gpu_lora.adapters,
    "rollouts": gpu_rollouts.update_and_sleep,
    "host-cache": gpu_tiers.host_hit,
    "1b": partial(gpu_models.throughput, "Llama-3.2-1B", None),
    "8b-int4": partial(gpu_models.throughput, "Llama-3.1-8B", "int4"),
    "8b": partial(gpu_models.throughput, "Llama-3.1-8B", None, under_load=True),
    "8b-fp8": partial(gpu_models.throughput, "Llama-3.1-8B", "fp8", under_load=True),
    "30b": partial(gpu_models.throughput, "Qwen3-30B-A3B", None, under_load=True),
    "30b-fp8": partial(gpu_models.throughput, "Qwen3-30B-A3B", "fp8", under_load=True),
    "35b-fp8": partial(gpu_models.throughput, "Qwen3.5-35B-A3B", "fp8", under_load=True),
    "gpt-oss": gpu_models.gpt_oss,
    "8b-deterministic": partial(gpu_models.deterministic, "Llama-3.1-8B", None),
    "35b-fp8-deterministic": partial(gpu_models.deterministic, "Qwen3.5-35B-A3B", "fp8"),
    "pytorch": partial(gpu_pytorch.beside_transformers, "Llama-3.2-1B"),
    "cpu-experts": gpu_models.cpu_experts,
    "start-up": gpu_models.start_up,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]}; there are {', '.join(CASES)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    gpu, bandwidth = torch.cuda.get_device_name(), memory_bandwidth()
    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    print(f"{gpu}, {bandwidth / 1e12:.2f} TB/s, {versions}", flush=True)
    figures, failed = [], []
    report = {"gpu": gpu, "bandwidth": bandwidth, "versions": versions, "figures": figures}
    for case in options.cases or CASES:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            for figure in CASES[case](bandwidth):
                print(figure, flush=True)
                figures.append(asdict(figure))
        except Exception:  # a wrong result or a missing peer must not cost the other cases
            traceback.print_exc()
            failed.append(case)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
