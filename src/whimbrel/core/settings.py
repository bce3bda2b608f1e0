"""The engine's flags."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from whimbrel.core.errors import SettingsError

Device = Literal["auto", "cpu", "cuda", "reference"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["int4", "int8", "fp8"]
KvCacheDType = Literal["auto", "fp8"]
IndexerDType = Literal["auto", "fp8", "mxfp4"]
AttentionBackend = Literal["auto", "triton", "flashinfer"]
LoadFormat = Literal["auto", "dummy"]

_CHOICES = {
    "device": get_args(Device),
    "dtype": get_args(DType),
    "quantization": (*get_args(Quantization), None),
    "kv_cache_dtype": get_args(KvCacheDType),
    "indexer_dtype": get_args(IndexerDType),
    "attention_backend": get_args(AttentionBackend),
    "load_format": get_args(LoadFormat),
}
_LARGEST_TREE = 32  # nodes, of which a mask's 31 bits can tell all but the last apart
_LARGEST = {
    "max_model_len": 2**30,
    "max_total_tokens": 2**30,
    "max_num_batched_tokens": 2**18,
    "max_num_seqs": 2**13,
    "threads": 1024,
    "speculative_steps": _LARGEST_TREE - 1,
    "speculative_topk": 8,
    "speculative_tokens": _LARGEST_TREE,
    "tp": 1024,
    "dp": 1024,
    "ep": 1024,
}
_SWITCHES = ("prefix_cache", "speculative_adaptive", "two_batch_overlap", "cpu_experts")


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """One field per engine flag. A size left at `None` is chosen from the machine and model."""

    device: Device = "auto"
    dtype: DType = "auto"
    quantization: Quantization | None = None
    kv_cache_dtype: KvCacheDType = "auto"
    indexer_dtype: IndexerDType = "auto"
    attention_backend: AttentionBackend = "auto"
    max_model_len: int | None = None
    max_total_tokens: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    prefix_cache: bool = True
    threads: int | None = None
    speculative: str | None = None
    speculative_steps: int | None = None
    speculative_topk: int | None = None
    speculative_tokens: int | None = None
    speculative_adaptive: bool = True
    tp: int = 1
    dp: int = 1
    ep: int = 1
    two_batch_overlap: bool = False
    cpu_experts: bool = False
    load_format: LoadFormat = "auto"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(filter(None, choices))
                raise SettingsError(f"{name} must be one of {listed}, not {value!r}")
        for name, largest in _LARGEST.items():
            value, default = getattr(self, name), getattr(EngineSettings, name)
            if value is None and default is None:
                continue
            if type(value) is not int or value < 1:
                raise SettingsError(f"{name} must be a positive integer, not {value!r}")
            if value > largest:
                raise SettingsError(f"{name} may be at most {largest}, not {value}")
        for name in _SWITCHES:
            if type(value := getattr(self, name)) is not bool:
                raise SettingsError(f"{name} must be True or False, not {value!r}")
        if isinstance(self.speculative, os.PathLike):
            object.__setattr__(self, "speculative", os.fspath(self.speculative))
        if not isinstance(self.speculative, str | None) or self.speculative == "":
            raise SettingsError(
                f"speculative takes ngram, mtp or a model, not {self.speculative!r}"
            )
        self.check_combinations()

    def check_combinations(
        self, *, has_experts: bool = True, has_encoder: bool = False, compresses_cache: bool = False
    ) -> None:
        """Refuses flags that go badly together, or with a kind of model, before anything loads."""
        max_num_seqs, budget = self.max_num_seqs, self.max_num_batched_tokens
        pool, context = self.max_total_tokens, self.max_model_len
        tree = self.speculative_steps, self.speculative_topk, self.speculative_tokens
        steps, topk, nodes = (size or 0 for size in tree)
        most = 1 + topk + (steps - 1) * topk**2  # the root, and every guess that is drafted
        given = f"with {steps} steps and a topk of {topk},"
        refusals = {
            f"max_num_batched_tokens ({budget}) cannot give a token to each of max_num_seqs "
            f"({max_num_seqs})": max_num_seqs and budget and budget < max_num_seqs,
            f"max_total_tokens ({pool}) cannot hold one request of max_model_len ({context})": (
                pool and context and pool < context
            ),
            "speculative_steps, speculative_topk and speculative_tokens need speculative": (
                any(tree) and not self.speculative
            ),
            "speculative ngram drafts chains, so speculative_topk must be 1": (
                self.speculative == "ngram" and topk > 1
            ),
            "the model or draft compresses its cache: speculative_topk must be 1": (
                compresses_cache and topk > 1
            ),
            f"{given} speculative_tokens must be {most}": all(tree) and topk == 1 and nodes != most,
            f"{given} speculative_tokens must be from 2 to {most}": (
                all(tree) and not 2 <= nodes <= most
            ),
            f"{given} (speculative_steps − 1) × speculative_topk is {(steps - 1) * topk}, but may "
            f"be at most {_LARGEST_TREE}": (steps - 1) * topk > _LARGEST_TREE,
            f"dp ({self.dp}) must divide tp ({self.tp}), the number of ranks": self.tp % self.dp,
            f"ep ({self.ep}) must divide tp ({self.tp}), the number of ranks": self.tp % self.ep,
            "two_batch_overlap hides the all-to-all of experts, so dp and ep must be above 1": (
                self.two_batch_overlap and 1 in (self.dp, self.ep)
            ),
            "two_batch_overlap does not run with attention_backend flashinfer": (
                self.two_batch_overlap and self.attention_backend == "flashinfer"
            ),
            f"attention_backend applies to GPUs only, but device is {self.device}": (
                self.attention_backend != "auto" and self.device not in ("auto", "cuda")
            ),
            "attention_backend flashinfer does not run float32 or an FP8 cache: use triton": (
                self.attention_backend == "flashinfer"
                and (self.dtype == "float32" or self.kv_cache_dtype == "fp8")
            ),
            f"cpu_experts runs the rest of the model on a GPU, but device is {self.device}": (
                self.cpu_experts and self.device not in ("auto", "cuda")
            ),
            "ep, two_batch_overlap and cpu_experts need a model with experts": (
                not has_experts and (self.ep > 1 or self.cpu_experts)
            ),
            "speculative does not apply to models with an encoder": (
                has_encoder and self.speculative
            ),
            "tp does not apply to models with an encoder": has_encoder and self.tp > 1,
        }
        for reason, applies in refusals.items():
            if applies:
                raise SettingsError(reason)


@dataclass(frozen=True)
class Capacity:
    """The sizes that a started engine settled on."""

    context: int  # tokens in one request, prompt and answer together
    pages: int  # in the cache pool, the reserved page included
    page_size: int  # tokens
    step_tokens: int  # the budget of one step
    max_num_seqs: int  # requests that may run at once
    window: int = 0  # tokens that windowed caches keep; 0 if the model has none
    recent_pages: int = 0  # in the pool of those caches, the reserved page included
    source_length: int = 0  # entries that an encoder writes for each request; 0 if there is none
    step_new_requests: int | None = None  # requests that may take a seat in one step, if not all

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
