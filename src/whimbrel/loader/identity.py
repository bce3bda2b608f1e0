"""A digest of all that decides the bits of a model's cached pages, apart from the prompt."""

import hashlib
import json
import platform
from collections.abc import Sequence
from dataclasses import fields
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np

from whimbrel.backends.cpu.isa import instruction_set
from whimbrel.checkpoint import Checkpoint, open_checkpoint
from whimbrel.checkpoint.digests import full_digest
from whimbrel.core.settings import SERVING, Capacity, EngineSettings
from whimbrel.layers.scope import Cache, Scope
from whimbrel.tiers.disk import Disk

# Flags that change no page, or whose effect is covered in another way. A new flag counts unless it
# is listed here or is for serving.
_NEUTRAL_FLAGS = frozenset(
    {
        *("cache_dir", "cache_size", "host_cache_size", "weight_cache", "weight_cache_size"),
        *("device", "dtype", "threads"),
        *("max_model_len", "max_total_tokens", "max_num_batched_tokens", "max_num_seqs"),
        *("gpu_memory_utilization", "kv_cache_memory_bytes", "max_state_snapshots"),
        *("revision", "download_dir", "tokenizer", "tokenizer_revision", "hf_overrides"),
        *("limit_mm_per_prompt", "allowed_media_domains", "lora_modules", "enable_lora"),
        *("speculative_steps", "speculative_topk", "speculative_tokens", "speculative_adaptive"),
    }
)
_LIBRARIES = {"cuda": ("torch", "triton"), "pytorch": ("torch",)}  # by back end


def model_identity(
    settings: EngineSettings,
    scope: Scope,
    capacity: Capacity,
    caches: Sequence[Cache],
    disk: Disk | None,
    sample: bytes,
) -> bytes:
    """Digest a loaded model's files and flags, this rank's share, the hardware and the code."""
    ops, checkpoint = scope.ops, scope.checkpoint
    flags = (it.name for it in fields(settings) if it.metadata["heading"] != SERVING)
    libraries = ["whimbrel", "numpy", "ml_dtypes", "gguf"]
    libraries += ["flashinfer-python"] * (settings.attention_backend == "flashinfer")
    facts = {
        "model": _files(checkpoint, disk),
        "sample": sample.hex(),  # through which the tokenizer decides calibrated weights
        "flags": {name: getattr(settings, name) for name in flags if name not in _NEUTRAL_FLAGS},
        "adapters": settings.takes_adapters,
        "rank": scope.ranks.replica.place,
        "layout": [capacity.page_size, capacity.rope_switch, [repr(it.spec) for it in caches]],
        "device": [ops.name, ops.hardware, ops.dtype.name],
        # The host makes RoPE's table, rounds weights, and may run experts.
        "host": [platform.machine(), platform.libc_ver(), instruction_set(), _numpy_kernels()],
        "versions": list(map(version, libraries)),
        # By their modules, since ROCm's Triton is installed under another name.
        "compilers": [import_module(name).__version__ for name in _LIBRARIES.get(ops.name, ())],
        "code": _code_digest(),
    }
    if settings.speculative not in (None, "ngram", "mtp"):  # a head's features are cached too
        name, source = str(settings.speculative), checkpoint.source.for_another()
        draft = open_checkpoint(name, settings.load_format, is_draft=True, source=source)
        facts["draft"] = _files(draft, disk)
    return hashlib.blake2b(json.dumps(facts, sort_keys=True, default=repr).encode()).digest()


def _files(checkpoint: Checkpoint, disk: Disk | None) -> object:
    with checkpoint.unchanging():
        weights = [
            (disk.digest(it.path, partial(full_digest, it)) if disk else full_digest(it)).hex()
            for it in checkpoint.weight_files
        ]
    return weights, checkpoint.config, checkpoint.image_processor_config()


def _numpy_kernels() -> object:
    return np.show_config("dicts").get("SIMD Extensions")


@cache
def _code_digest() -> str:
    """Hash the package's sources and native module, which change more often than its version."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    native = Path(str(import_module("whimbrel._native").__file__))
    for path in *sorted(package.rglob("*.py")), native:
        digest.update(path.read_bytes())
    return digest.hexdigest()
