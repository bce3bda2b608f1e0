"""The engine's flags, and the sizes that a started engine settles on."""

# ruff: noqa: RUF009  (`_flag` returns a `dataclasses.field`)

import os
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from functools import partial
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from whimbrel.core.adapters import named_adapters
from whimbrel.core.aliases import parse_size
from whimbrel.core.cache import GroupCapacity, ImageCapacity
from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.core.sampling import SAMPLING_FIELDS, SamplingParams

DType = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["int4", "int8", "fp8"]
KvCacheDType = Literal["auto", "fp8"]
IndexerDType = Literal["auto", "fp8", "mxfp4"]
AttentionBackend = Literal["auto", "triton", "flashinfer"]
LoadFormat = Literal["auto", "dummy"]

_ACCELERATORS = "npu", "xpu", "mps"  # PyTorch's names for them, which may take an index
_DEVICES = "auto", "cpu", "cuda", *_ACCELERATORS, "reference", "torch:DEVICE"
CACHE_SIZE = 16 * 2**30  # bytes
WEIGHT_CACHE_SIZE = 32 * 2**30
SAVE_SECONDS = 60  # the most that an engine which is closing takes to save its prefix cache
_MAX_IMAGES = 128
_LARGEST_TREE = 32  # nodes, of which a mask's 31 bits can tell all but the last apart


def _flag(
    heading: str,
    default: object,
    meaning: str,
    *,
    largest: int | None = None,
    metavar: str = "",
) -> Any:
    """Declare a field with its help text. One with a `largest` is a positive integer."""
    metavar = metavar or ("N" if largest else "NAME")
    metadata = {"heading": heading, "help": meaning, "largest": largest}
    return field(default=default, metadata=metadata | {"metavar": metavar})


SERVING = "defaults and requirements"  # the heading of the flags that only `serve` and `LLM` take
ADAPTERS = "LoRA adapters"  # and of those that `batch` takes too
_model = partial(_flag, "model and device")
_memory = partial(_flag, "memory and batching")
_speculation = partial(_flag, "speculation")
_parallel = partial(_flag, "parallelism")
_images = partial(_flag, "images")
_serving = partial(_flag, SERVING)
_adapters = partial(_flag, ADAPTERS)


def choices_of(setting: Field[Any]) -> tuple[str, ...]:
    """The strings of the field's `Literal` type, optional or not. Empty for any other type."""
    for kind in setting.type, *get_args(setting.type):
        if get_origin(kind) is Literal:
            return get_args(kind)
    return ()


def _check(setting: Field[Any], value: object) -> None:
    name, largest, choices = setting.name, setting.metadata["largest"], choices_of(setting)
    if value is None and setting.default is None:
        return
    if choices and value not in choices:
        raise SettingsError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if setting.type is bool and type(value) is not bool:
        raise SettingsError(f"{name} must be True or False, not {value!r}")
    if setting.metadata["metavar"] == "JSON" and not isinstance(value, dict):
        raise SettingsError(f"{name} must be a JSON object, not {value!r:.40}")
    is_names = isinstance(value, list | tuple) and all(isinstance(it, str) for it in value)
    if setting.metadata["metavar"] == "HOST" and not is_names:
        raise SettingsError(f"{name} must be a list of host names, not {value!r:.40}")
    if largest:
        if type(value) is not int or value < 1:
            raise SettingsError(f"{name} must be a positive integer, not {value!r}")
        if value > largest:
            raise SettingsError(f"{name} may be at most {largest}, not {value}")


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address:
            return parts.hostname, parts.port
    raise SettingsError(f"transfer_address must be HOST:PORT, not {address!r:.80}")


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The engine's flags, for the command line and for `LLM`. Checks and help derive from these.

    A size left at `None` is chosen from the machine and the model.
    """

    device: str = _model(
        "auto", "auto, cpu, cuda, npu, xpu, mps, torch:DEVICE (plain PyTorch) or reference (NumPy)."
    )
    dtype: DType = _model("auto", "float32 is the exact, slower mode.")
    quantization: Quantization | None = _model(
        None, "Applied while loading a float checkpoint. Default: run what is stored."
    )
    calibrate: bool = _model(True, "Round to int4 for the inputs of a built-in sample.")
    weight_cache: bool = _model(True, "Keep the weights that a CPU has rounded on disk.")
    weight_cache_size: int | None = _model(
        None,
        f"The most bytes in the weight cache. Default: {WEIGHT_CACHE_SIZE >> 30}G.",
        largest=2**50,
        metavar="SIZE",
    )
    kv_cache_dtype: KvCacheDType = _memory("auto", "fp8 halves the KV cache.")
    indexer_dtype: IndexerDType = _model(
        "auto", "The keys of sparse attention's indexer. Default: fp8, or exact with float32."
    )
    attention_backend: AttentionBackend = _model("auto", "The attention kernels of a GPU.")
    deterministic: bool = _model(
        False, "On a GPU, give a request the same bits whatever runs beside it, as a CPU does."
    )
    max_model_len: int | None = _memory(
        None, "The context limit, in tokens. Default: the model's, if memory allows.", largest=2**30
    )
    max_total_tokens: int | None = _memory(
        None, "The size of the KV cache. Default: what memory allows.", largest=2**30
    )
    gpu_memory_utilization: float | None = _memory(
        None, "The share of a GPU's memory to use in all. Default: what is free.", metavar="X"
    )
    kv_cache_memory_bytes: int | None = _memory(
        None, "The most memory for the caches of each rank.", largest=2**50
    )
    max_num_batched_tokens: int | None = _memory(
        None, "The token budget of one step.", largest=2**18
    )
    max_num_seqs: int | None = _memory(None, "The requests that may run at once.", largest=2**14)
    prefix_cache: bool = _memory(True, "Reuse the KV cache of prompts that start alike.")
    max_state_snapshots: int | None = _memory(
        None,
        "Recurrent states that the prefix cache has room for. Default: what memory allows.",
        largest=2**20,
    )
    cache_dir: str | None = _memory(
        None, "A folder that keeps the prefix cache across restarts.", metavar="DIR"
    )
    cache_size: int | None = _memory(
        None,
        f"The most bytes in --cache-dir. Default: {CACHE_SIZE >> 30}G.",
        largest=2**50,
        metavar="SIZE",
    )
    host_cache_size: int | None = _memory(
        None,
        "Bytes of host memory for the pages that each GPU evicts.",
        largest=2**50,
        metavar="SIZE",
    )
    threads: int | None = _model(
        None, "For each rank. Default: the physical cores that this process may use.", largest=1024
    )
    speculative: str | None = _speculation(
        None, "ngram, mtp, or a draft model, EAGLE head or DFlash drafter."
    )
    speculative_steps: int | None = _speculation(
        None, "The greatest depth of a draft, in tokens.", largest=_LARGEST_TREE - 1
    )
    speculative_topk: int | None = _speculation(
        None, "Branches at each step; 1 is a chain.", largest=8
    )
    speculative_tokens: int | None = _speculation(
        None, "The nodes of a tree that are verified, the root included.", largest=_LARGEST_TREE
    )
    speculative_adaptive: bool = _speculation(
        True, "Draft only as deep as measured acceptance and cost make worthwhile."
    )
    tp: int = _parallel(1, "Ranks, each a process with a share of the model.", largest=1024)
    dp: int = _parallel(
        1, "Replicas of attention, each with its own requests. It divides --tp.", largest=1024
    )
    ep: int = _parallel(
        1, "Groups of ranks that own different experts. It divides --tp.", largest=1024
    )
    two_batch_overlap: bool = _parallel(
        False, "Compute one micro-batch during the all-to-all of the other."
    )
    cpu_experts: bool = _parallel(False, "Run routed experts on the CPU, and the rest on the GPU.")
    revision: str | None = _model(None, "A branch, tag or commit of a model on huggingface.co.")
    tokenizer: str | None = _model(
        None, "A name or a folder whose tokenizer and chat template replace the model's."
    )
    tokenizer_revision: str | None = _model(None, "The same as --revision, for the tokenizer.")
    hf_overrides: dict[str, Any] | None = _model(
        None, "Keys to change in config.json. Objects are merged.", metavar="JSON"
    )
    download_dir: str | None = _model(
        None, "The cache for downloads. Default: Hugging Face's, HF_HUB_CACHE."
    )
    language_model_only: bool = _images(False, "Load no vision tower, and refuse images.")
    limit_mm_per_prompt: dict[str, Any] | None = _images(
        None, f'The most images in a request. Default: {{"image": {_MAX_IMAGES}}}.', metavar="JSON"
    )
    mm_processor_kwargs: dict[str, Any] | None = _images(
        None, 'Changes to the resizing, such as {"max_pixels": 1000000}.', metavar="JSON"
    )
    allowed_media_domains: list[str] | None = _images(
        None, "The hosts that images may be fetched from. Default: only data URLs.", metavar="HOST"
    )
    load_format: LoadFormat = _model("auto", "dummy makes random weights, for benchmarks.")
    lora_modules: list[Any] | None = _adapters(
        None, "PEFT adapters, which a request chooses by its model.", metavar="NAME=PATH"
    )
    enable_lora: bool = _adapters(False, "Keep room for adapters that come later.")
    max_loras: int = _adapters(8, "The adapters that may run at once.", largest=256)
    max_lora_rank: int | None = _adapters(
        None, "Default: 16, or the greatest in --lora-modules.", largest=512
    )
    allow_runtime_lora_updating: bool = _serving(
        False, "Let callers of the server load and unload adapters, from any path."
    )
    allow_weight_updates: bool = _serving(
        False, "Let callers of the server replace the weights, from any folder."
    )
    enable_sleep_mode: bool = _serving(
        False, "Let callers of the server put the engine to sleep, and wake it."
    )
    role: Literal["prefill", "decode"] | None = _serving(
        None, "A decode server has its prompts computed by a prefill server."
    )
    transfer_address: str | None = _serving(
        None, "Where the prefill server listens for decode servers.", metavar="HOST:PORT"
    )
    transfer_key: str | None = _serving(
        None, "A certificate and its private key, in PEM: the same for both roles.", metavar="FILE"
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _serving(
        "raw_logprobs", "processed_logprobs are taken after penalties, temperature and filters."
    )
    seed: int | None = _serving(
        None, "Draws a seed for each request that has none, so that a run repeats.", metavar="N"
    )
    generation_config: Literal["auto", "vllm"] = _serving(
        "auto", "vllm drops the model's sampling defaults."
    )
    override_generation_config: dict[str, Any] | None = _serving(
        None, 'Sampling defaults, such as {"temperature": 0.6}.', metavar="JSON"
    )
    default_chat_template_kwargs: dict[str, Any] | None = _serving(
        None, "Variables of the chat template, unless a request sets them.", metavar="JSON"
    )
    require_quantization: str | None = _serving(
        None, "Refuse a checkpoint that is not stored in this format, such as awq."
    )
    require_dtype: Literal["bfloat16", "float16"] | None = _serving(
        None, "Refuse to run the model, and so its KV cache, in another type."
    )
    require_tool_format: bool = _serving(
        False, "Refuse a chat template that has no known format of tool calls."
    )
    require_reasoning_format: bool = _serving(
        False, "Refuse a chat template that has no known format of reasoning."
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            if setting.metadata["metavar"] == "SIZE":
                object.__setattr__(self, setting.name, parse_size(getattr(self, setting.name)))
            _check(setting, getattr(self, setting.name))
        if self.device not in _DEVICES and not self.torch_device:
            raise SettingsError(f"device must be one of {', '.join(_DEVICES)}, not {self.device!r}")
        for name in "speculative", "tokenizer", "download_dir", "cache_dir":
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        for name in "revision", "tokenizer", "tokenizer_revision", "download_dir", "cache_dir":
            if not isinstance(text := getattr(self, name), str | None) or text == "":
                raise SettingsError(f"{name} must be a name, not {text!r:.40}")
        if not isinstance(self.speculative, str | None) or self.speculative == "":
            raise SettingsError(
                f"speculative takes ngram, mtp or a model, not {self.speculative!r}"
            )
        if not isinstance(self.lora_modules, list | None):
            raise SettingsError(f"lora_modules takes a list, not {self.lora_modules!r:.40}")
        named_adapters(self.lora_modules or ())
        share = self.gpu_memory_utilization
        if share is not None and not (type(share) in (int, float) and 0 < share <= 1):
            message = f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}"
            raise SettingsError(message)
        try:
            SamplingParams(seed=self.seed, **self.sampling_overrides())
        except RequestError as error:
            source = "" if error.field == "seed" else "override_generation_config: "
            raise SettingsError(f"{source}{error}") from None
        if type(self.max_images) is not int or self.max_images < 0:
            raise SettingsError(
                f"limit_mm_per_prompt: image must be a count, not {self.max_images}"
            )
        if self.dtype != "auto":
            self.check_dtype(self.dtype)
        if self.transfer_address is not None:
            _host_and_port(self.transfer_address)
        self.check_combinations()

    def check_dtype(self, dtype: str) -> None:
        """Refuse the type that the model is about to run in, unless it fits `require_dtype`."""
        if (wanted := self.require_dtype) not in (None, dtype):
            raise SettingsError(
                f"kv_cache_dtype or require_dtype asks for {wanted}, but the model and its cache "
                f"run in {dtype}: leave it out, or give dtype {wanted}"
            )

    def sampling_overrides(self) -> dict[str, Any]:
        """`override_generation_config`, as keywords of `SamplingParams`."""
        names = {each.config_key: each.name for each in SAMPLING_FIELDS if each.config_key}
        given = self.override_generation_config or {}
        for key in given.keys() - names:
            known = ", ".join(names)
            raise SettingsError(f"override_generation_config has no key {key!r}; it has {known}")
        return {names[key]: value for key, value in given.items()}

    @property
    def adapter_paths(self) -> dict[str, str]:
        """`lora_modules`, by name."""
        return named_adapters(self.lora_modules or ())

    @property
    def takes_adapters(self) -> bool:
        return bool(self.enable_lora or self.lora_modules or self.allow_runtime_lora_updating)

    @property
    def max_images(self) -> int:
        """The most images in one request."""
        limit = (self.limit_mm_per_prompt or {}).get("image", _MAX_IMAGES)
        limit = limit.get("count", _MAX_IMAGES) if isinstance(limit, dict) else limit
        return 0 if self.language_model_only else limit

    @property
    def transfer_endpoint(self) -> tuple[str, int]:
        return _host_and_port(str(self.transfer_address))

    @property
    def torch_device(self) -> str:
        """PyTorch's name for the device, if the PyTorch back end runs it, and otherwise empty."""
        if not isinstance(self.device, str):
            return ""
        kind, _, name = self.device.partition(":")
        return self.device if kind in _ACCELERATORS else name if kind == "torch" else ""

    def check_combinations(
        self,
        *,
        has_experts: bool = True,
        has_encoder: bool = False,
        compresses_cache: bool = False,
        has_state: bool = False,
        pools: bool = False,
    ) -> None:
        """Refuse flags that conflict with each other or with the model, before anything loads."""
        max_num_seqs, budget = self.max_num_seqs, self.max_num_batched_tokens
        pool, context = self.max_total_tokens, self.max_model_len
        tree = self.speculative_steps, self.speculative_topk, self.speculative_tokens
        steps, topk, nodes = (size or 0 for size in tree)
        most = 1 + topk + (steps - 1) * topk**2  # the root, and every draft token
        given = f"with {steps} steps and a topk of {topk},"
        roles = self.role, self.transfer_address, self.transfer_key
        refusals = {
            f"max_num_batched_tokens ({budget}) cannot give a token to each of max_num_seqs "
            f"({max_num_seqs})": max_num_seqs and budget and budget < max_num_seqs,
            f"max_total_tokens ({pool}) cannot hold one request of max_model_len ({context})": (
                pool and context and pool < context
            ),
            "max_state_snapshots needs prefix_cache": (
                self.max_state_snapshots and not self.prefix_cache
            ),
            "cache_dir and host_cache_size need prefix_cache": (
                (self.cache_dir or self.host_cache_size) and not self.prefix_cache
            ),
            "cache_size needs cache_dir": self.cache_size and not self.cache_dir,
            "role, transfer_address and transfer_key go together": any(roles) and not all(roles),
            "role needs prefix_cache, and runs on one rank": (
                self.role and (self.tp > 1 or not self.prefix_cache)
            ),
            "role does not run with allow_weight_updates or enable_sleep_mode": (
                self.role and (self.allow_weight_updates or self.enable_sleep_mode)
            ),
            "enable_sleep_mode does not run on device mps, whose tensors PyTorch cannot empty": (
                self.enable_sleep_mode and self.torch_device.startswith("mps")
            ),
            "role applies only to models that generate from text": (
                self.role and (has_encoder or pools)
            ),
            "give cache_dir and host_cache_size to the prefill server, not to role decode": (
                self.role == "decode" and (self.cache_dir or self.host_cache_size)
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
            "the model or draft has recurrent layers, which run no trees: speculative_topk must "
            "be 1": has_state and topk > 1,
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
            f"attention_backend chooses among kernels of device cuda, not {self.device}": (
                self.attention_backend != "auto" and self.device not in ("auto", "cuda")
            ),
            "attention_backend flashinfer does not run dtype float32: use triton": (
                self.attention_backend == "flashinfer" and self.dtype == "float32"
            ),
            f"cpu_experts runs the rest of the model on device cuda, not {self.device}": (
                self.cpu_experts and self.device not in ("auto", "cuda")
            ),
            f"tp runs its ranks on device cpu or cuda, not {self.device}": (
                self.tp > 1 and self.torch_device
            ),
            f"deterministic runs on device cpu or cuda, not {self.device}": (
                self.deterministic and (self.torch_device or self.device == "reference")
            ),
            "deterministic does not run with attention_backend flashinfer": (
                self.deterministic and self.attention_backend == "flashinfer"
            ),
            "deterministic verifies no trees, whose keys lie elsewhere: speculative_topk must be "
            "1": self.deterministic and topk > 1,
            f"gpu_memory_utilization is for device cuda: on {self.device}, give "
            "kv_cache_memory_bytes": (
                self.gpu_memory_utilization and self.torch_device not in ("", "cpu")
            ),
            "ep, two_batch_overlap and cpu_experts need a model with experts": (
                not has_experts and (self.ep > 1 or self.cpu_experts)
            ),
            "speculative does not apply to models with an encoder": (
                has_encoder and self.speculative
            ),
            "LoRA adapters apply only to models that generate from text": (
                (has_encoder or pools) and self.takes_adapters
            ),
            "LoRA adapters do not run with dp: use tp alone, or a server for each replica": (
                self.dp > 1 and self.takes_adapters
            ),
            "processed_logprobs do not apply to speculative or to models with an encoder": (
                self.logprobs_mode == "processed_logprobs" and (self.speculative or has_encoder)
            ),
            "tp does not apply to models with an encoder": has_encoder and self.tp > 1,
            "speculative and tp do not apply to models that embed or score": (
                pools and (self.speculative or self.tp > 1)
            ),
        }
        for reason, applies in refusals.items():
            if applies:
                raise SettingsError(reason)


@dataclass(frozen=True)
class Capacity:
    """The sizes that a started engine settled on."""

    context: int  # tokens in one request, prompt and answer together
    page_size: int  # tokens
    step_tokens: int  # the budget of one step
    max_num_seqs: int  # requests that may run at once
    groups: tuple[GroupCapacity, ...]  # at most one of each kind; the first is the full one
    # With LongRoPE, the length past which a request uses other frequencies for all of its tokens.
    # Its positions are then raised by this much, to reach their rows in RoPE's table.
    rope_switch: int = 0
    images: ImageCapacity | None = None
    whole_prompts: bool = False  # if so, a prompt is never cut: one past the budget runs alone

    @property
    def largest_step(self) -> int:
        """The most tokens in one step."""
        return max(self.step_tokens, self.context) if self.whole_prompts else self.step_tokens

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def table_width(self, group: GroupCapacity) -> int:
        """The most entries in one request's page table."""
        tokens = {"state": 1, "encoder": group.length}.get(group.kind, self.context)
        return self.pages_for(tokens)
