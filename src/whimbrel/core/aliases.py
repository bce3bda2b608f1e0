"""The flags of vLLM, SGLang and llama-server, and what each becomes here.

A flag maps to ours, or is accepted with a note, or is refused: always if ignoring it would change
answers or weaken security. `serve` and `LLM` both call `translate`.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from whimbrel.core.errors import SettingsError

Keywords = dict[str, Any]

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmMgG]?)")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_STORED_FORMATS = ("awq", "gptq", "modelopt", "compressed-tensors", "mxfp4", "auto-round", "gguf")
_DRAFT_METHODS = (None, "draft_model", "eagle", "eagle3", "dflash")
_FILES_DECIDE = "the checkpoint's files decide"


class Outcome(NamedTuple):
    """Our keywords for one flag, and anything to tell the user about it."""

    keywords: Keywords
    note: str = ""


class Translation(NamedTuple):
    keywords: Keywords
    notes: list[str]  # one line each


@dataclass(frozen=True)
class Alias:
    """A row of the table: flags that are all treated alike."""

    # Separated by commas. A flag with a value names its kind: N, X (a float), JSON or another word.
    flags: str
    meaning: str
    convert: Callable[[Any], Outcome]  # which raises `SettingsError` to refuse

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each flag's value; empty for a switch."""
        return {flag: kind for flag, _, kind in (f.partition(" ") for f in self.flags.split(", "))}


def keyword_of(flag: str) -> str:
    """A short flag keeps its dash, as an underscore: vLLM's `-tp` is not our `--tp`."""
    return flag.removeprefix("--").replace("-", "_")


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _same(flags: str, ours: str) -> Alias:
    return Alias(flags, f"{flag_of(ours)}.", lambda value: Outcome({ours: value}))


def _opposite(flags: str, ours: str) -> Alias:
    return Alias(flags, f"{flag_of(f'no_{ours}')}.", lambda value: Outcome({ours: not value}))


def _default_for(flags: str, key: str) -> Alias:
    def convert(value: float) -> Outcome:
        return Outcome({"override_generation_config": {key: value}})

    return Alias(flags, f"--override-generation-config.{key}.", convert)


def _not_needed(flags: str, reason: str, sets: str | None = None) -> Alias:
    """Flags that are accepted with a note. Given a value, they turn on our switch `sets`."""

    def convert(value: Any) -> Outcome:
        return Outcome({sets: True} if sets and value else {}, f"is not needed: {reason}")

    return Alias(flags, f"Not needed: {reason}.", convert)


def _refused(flags: str, reason: str, *defaults: object) -> Alias:
    """Flags that are refused, except at one of their `defaults`, where they do nothing."""

    def convert(value: Any) -> Outcome:
        if value is False or value in ({}, [], *defaults):
            return Outcome({}, "is not needed at its default")
        raise SettingsError(f"is not supported: {reason}")

    return Alias(flags, f"Refused: {reason}.", convert)


def parse_size(value: Any) -> Any:
    """Turn text such as 8k or 20G into a number. Anything else is left for its flag to check."""
    match = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if match and (match[2] or "." not in value):
        return round(float(match[1]) * _UNITS[match[2]])
    return value


def _size(keyword: str, value: Any) -> Outcome:
    return Outcome({keyword: None if value in ("auto", "-1", -1) else parse_size(value)})


def _llama_context(value: int) -> Outcome:
    return Outcome({"max_model_len": value or None})


def _llama_layers(value: str) -> Outcome:
    if value in ("0", 0):
        return Outcome({"device": "cpu"})
    return Outcome({}, "is not needed: a GPU, if there is one, runs every layer")


def _llama_flash(value: str) -> Outcome:
    if value not in ("on", "off", "auto"):
        raise SettingsError("takes on, off or auto")
    return Outcome({}, "is not needed: attention is always fused")


def _dtype(value: Any) -> Outcome:
    names = {"half": "float16", "float": "float32"}
    name = str(value).removeprefix("torch.")
    return Outcome({"dtype": names.get(name, name)})


def _cache_dtype(value: Any) -> Outcome:
    if value in ("bfloat16", "bf16", "float16"):
        dtype = "bfloat16" if value == "bf16" else value
        return Outcome({"kv_cache_dtype": "auto", "require_dtype": dtype})
    if value not in ("auto", "fp8", "fp8_e4m3"):
        raise SettingsError(f"{value} is not supported: --kv-cache-dtype takes auto or fp8")
    return Outcome({"kv_cache_dtype": value.removesuffix("_e4m3")})


def _quantization(value: Any) -> Outcome:
    stored = re.sub(r"_(marlin|fp4|mixed|mxfp8)$", "", str(value)).replace("_", "-")
    return Outcome(
        {"require_quantization": stored} if stored in _STORED_FORMATS else {"quantization": value}
    )


def _load_format(value: Any) -> Outcome:
    if value in ("auto", "dummy"):
        return Outcome({"load_format": value})
    return Outcome({"load_format": "auto"}, f"is not needed: {_FILES_DECIDE}")


def _attention_backend(value: Any) -> Outcome:
    name = str(value).lower().removesuffix("_attn")
    if name in ("auto", "triton", "flashinfer"):
        return Outcome({"attention_backend": name})
    return Outcome({"attention_backend": "auto"}, f"{value} is not here, so auto chooses")


def _attention_config(config: Keywords) -> Outcome:
    keywords, note = _attention_backend(config["backend"]) if "backend" in config else Outcome({})
    if config.get("use_fp4_indexer_cache"):
        keywords["indexer_dtype"] = "mxfp4"
    return Outcome(keywords, note or _unused(config, "backend", "use_fp4_indexer_cache"))


def _speculative_config(config: Keywords) -> Outcome:
    method, draft = config.get("method"), config.get("model")
    if str(method).split("_")[-1] == "mtp":
        draft = "mtp"
    elif method == "ngram":
        draft = "ngram"
    elif method not in _DRAFT_METHODS:
        return Outcome({}, f"names {method}, a method that is not here: running without drafts")
    elif not draft:
        raise SettingsError("needs a model, or the method mtp or ngram")
    keywords = {"speculative": draft, "speculative_steps": config.get("num_speculative_tokens")}
    return Outcome(keywords, _unused(config, "method", "model", "num_speculative_tokens"))


def _unused(config: Keywords, *used: str) -> str:
    others = [key for key in config if key not in used]
    return f"has keys that are not needed: {', '.join(others)}" if others else ""


def _parallel(flags: str, meaning: str, keyword: str) -> Alias:
    """Flags that `_count_ranks` reads together, once all are known."""
    return Alias(flags, meaning, lambda value: Outcome({keyword: value}))


# Our own flags, with the further values that vLLM gives them.
WIDENED = (
    Alias("--max-model-len SIZE", "Also auto, -1, 32k and 32K.", partial(_size, "max_model_len")),
    *(
        Alias(f"{flag_of(keyword)} SIZE", "Also sizes such as 8k.", partial(_size, keyword))
        for keyword in ("max_num_batched_tokens", "kv_cache_memory_bytes")
    ),
    Alias("--dtype NAME", "Also half and float.", _dtype),
    Alias(
        "--kv-cache-dtype NAME", "Also fp8_e4m3. A 16-bit type is --require-dtype.", _cache_dtype
    ),
    Alias("--quantization NAME", "Also a stored format: --require-quantization.", _quantization),
    Alias("--load-format NAME", f"Other loaders are not needed: {_FILES_DECIDE}.", _load_format),
    Alias("--attention-backend NAME", "Any other name means auto.", _attention_backend),
)

ALIASES = (
    # vLLM
    _parallel(
        "--tensor-parallel-size N, --tensor-parallel N, -tp N",
        "--tp is this size times --data-parallel-size.",
        "tensor_parallel_size",
    ),
    _parallel("--data-parallel-size N, -dp N", "--dp.", "data_parallel_size"),
    _parallel("--enable-expert-parallel, -ep", "--ep, over all ranks.", "enable_expert_parallel"),
    _same("--enable-prefix-caching", "prefix_cache"),
    Alias("-q NAME", "--quantization.", _quantization),
    Alias(
        "--speculative-config JSON, -sc JSON",
        "method or model is --speculative, and num_speculative_tokens is --speculative-steps.",
        _speculative_config,
    ),
    Alias(
        "--attention-config JSON, -ac JSON",
        "backend is --attention-backend, and use_fp4_indexer_cache is --indexer-dtype mxfp4.",
        _attention_config,
    ),
    Alias(
        "--rope-scaling JSON",
        "--hf-overrides.rope_scaling.",
        lambda scaling: Outcome({"hf_overrides": {"rope_scaling": scaling}}),
    ),
    _opposite("--disable-log-requests, --disable-uvicorn-access-log", "log_requests"),
    _same("--enable-log-requests", "log_requests"),
    Alias(
        "--uvicorn-log-level NAME",
        "--log-level.",
        lambda level: Outcome({"log_level": "debug" if level == "trace" else level}),
    ),
    # SGLang and llama-server
    _same("--json-model-override-args JSON", "hf_overrides"),
    _same("--tokenizer-path NAME", "tokenizer"),
    _same("--tp-size N", "tp"),
    _same("--dp-size N", "dp"),
    _same("--ep-size N", "ep"),
    _same("--context-length N", "max_model_len"),
    Alias("--ctx-size N, -c N", "--max-model-len; 0 is the model's.", _llama_context),
    _same("--mem-fraction-static X", "gpu_memory_utilization"),
    _same("--max-running-requests N, --parallel N, -np N", "max_num_seqs"),
    _same("--chunked-prefill-size N, --batch-size N, -b N", "max_num_batched_tokens"),
    _opposite("--disable-radix-cache", "prefix_cache"),
    _same("--max-loras-per-batch N", "max_loras"),
    _same("--random-seed N", "seed"),
    _same("--speculative-draft-model-path NAME, --model-draft NAME, -md NAME", "speculative"),
    _same("--speculative-num-steps N, --draft-max N", "speculative_steps"),
    _same("--speculative-eagle-topk N", "speculative_topk"),
    _same("--speculative-num-draft-tokens N", "speculative_tokens"),
    _same("--enable-two-batch-overlap", "two_batch_overlap"),
    _same("--cpu-moe, -cmoe", "cpu_experts"),
    _same("-t N", "threads"),
    _same("--chat-template-kwargs JSON", "default_chat_template_kwargs"),
    Alias("--n-gpu-layers NAME, --gpu-layers NAME, -ngl NAME", "0 is --device cpu.", _llama_layers),
    Alias("--flash-attn NAME, -fa NAME", "Not needed: attention is always fused.", _llama_flash),
    _default_for("--temp X", "temperature"),
    _default_for("--top-p X", "top_p"),
    _default_for("--top-k N", "top_k"),
    _default_for("--min-p X", "min_p"),
    _default_for("--repeat-penalty X", "repetition_penalty"),
    # Accepted
    _not_needed(
        "--tool-call-parser NAME, --enable-auto-tool-choice",
        "the chat template gives the format of calls",
        sets="require_tool_format",
    ),
    _not_needed(
        "--reasoning-parser NAME, --reasoning-config JSON",
        "the chat template gives the format of reasoning",
        sets="require_reasoning_format",
    ),
    _not_needed("--max-cpu-loras N", "every loaded adapter stays in the host's memory"),
    _not_needed(
        "--lora-dtype NAME, --fully-sharded-loras, --lora-extra-vocab-size N, --lora-backend NAME, "
        "--specialize-active-lora",
        "adapters have the model's type, vocabulary and shards",
    ),
    _not_needed("--jinja", "the chat template is always used"),
    _not_needed("--trust-remote-code, --code-revision NAME", "a checkpoint's code is never run"),
    _not_needed("--enable-dp-attention", "--dp always replicates attention alone"),
    _not_needed("--enable-metrics, --metrics", "/metrics is always served"),
    _not_needed("--enable-prompt-tokens-details", "usage always counts cached tokens"),
    _not_needed("--scheduling-policy NAME", "requests start by priority, and then in order"),
    _not_needed("--enable-request-id-headers", "every reply has X-Request-Id"),
    _not_needed("--disable-log-stats", "statistics are at /metrics, and not in the log"),
    _not_needed(
        "--block-size N, --async-scheduling, --enable-chunked-prefill, --enforce-eager, "
        "--compilation-config JSON, -cc JSON, --optimization-level N, -O N, --kernel-config JSON, "
        "--moe-backend NAME, --linear-backend NAME, --all2all-backend NAME, --swap-space X, "
        "--distributed-executor-backend NAME, --disable-custom-all-reduce, --disable-cascade-attn, "
        "--max-cudagraph-capture-size N, --max-seq-len-to-capture N, --stream-interval N, "
        "--enable-flashinfer-autotune, --disable-hybrid-kv-cache-manager, --api-server-count N, "
        "--mamba-backend NAME, --mamba-cache-mode NAME, --mamba-block-size N, "
        "--mamba-cache-dtype NAME, --mamba-ssm-cache-dtype NAME, --guided-decoding-backend NAME, "
        "--page-size N, --disable-cuda-graph, --cuda-graph-max-bs N, --enable-torch-compile, "
        "--ubatch-size N, -ub N, --cont-batching, -cb, --mmap, --mlock",
        "it tunes another engine's kernels or scheduler",
    ),
    _not_needed(
        "--allowed-local-media-path NAME, --media-io-kwargs JSON, --video-pruning-rate X",
        "a chat takes no video or sound, and names no local files",
    ),
    _not_needed(
        "--mm-encoder-tp-mode NAME, --mm-encoder-attn-backend NAME, --mm-processor-cache-gb X, "
        "--mm-processor-cache-type NAME, --disable-chunked-mm-input, --skip-mm-profiling",
        "it tunes another engine's vision tower",
    ),
    _not_needed(
        "--tokenizer-mode NAME, --config-format NAME, --chat-template-content-format NAME",
        _FILES_DECIDE,
    ),
    # Refused
    _refused("--pipeline-parallel-size N, -pp N, --pp-size N", "use --tp", 1),
    _refused("--decode-context-parallel-size N, -dcp N", "use --dp", 1),
    _refused("--cpu-offload-gb X, --n-cpu-moe N", "use --cpu-experts", 0),
    *(
        _refused(
            flags,
            "on each host, run torchrun --nnodes N --nproc-per-node GPUS --node-rank RANK "
            "--master-addr HOST -m whimbrel serve MODEL --tp RANKS",
            default,
        )
        for flags, default in {
            "--nnodes N": 1,
            "--node-rank N, --master-addr NAME, --master-port NAME, --dist-init-addr NAME, "
            "--headless, --data-parallel-address NAME, --data-parallel-rpc-port NAME, "
            "--data-parallel-rank N, --data-parallel-start-rank N, --data-parallel-size-local N, "
            "--data-parallel-hybrid-lb": 0,
        }.items()
    ),
    _refused(
        "--cache-type-k NAME, -ctk NAME, --cache-type-v NAME, -ctv NAME",
        "the cache has the model's type, unless --kv-cache-dtype is fp8",
        "f16",
    ),
    _refused("--speculative-algorithm NAME", "give --speculative ngram, mtp or a draft model"),
    _refused(
        "--runner NAME, --task NAME, --convert NAME",
        "a model's own files say whether it generates, embeds or scores",
        *("auto", "generate", "pooling", "embed", "score"),
    ),
    _refused("--lora NAME, --lora-paths NAME", "give --lora-modules NAME=PATH, in PEFT's format"),
    _refused(
        "--default-mm-loras JSON, --enable-tower-connector-lora", "adapters change only text layers"
    ),
    _refused("--lora-target-modules NAME", "every layer that an adapter has is applied"),
    _refused("--kv-transfer-config JSON", "give --role, --transfer-address and --transfer-key"),
    _refused("--api-key-file NAME", "set WHIMBREL_API_KEY"),
    _refused(
        "--omni, --tool-server NAME, --logits-processors NAME, --middleware NAME, "
        "--tool-parser-plugin NAME, --tool-call-parser-plugin NAME, "
        "--reasoning-parser-plugin NAME, --io-processor-plugin NAME, --additional-config JSON",
        "it needs another program, or your own code",
    ),
)

_BY_KEYWORD = {
    keyword_of(flag): (flag, kind, alias)
    for alias in (*WIDENED, *ALIASES)
    for flag, kind in alias.kinds.items()
}


def translate(given: Mapping[str, Any]) -> Translation:
    """Turn keywords of other engines into ours. Those that are not in the table pass through.

    Where two set the same thing, the later wins. A value of `None` counts as not given.
    """
    keywords: Keywords = {}
    notes = []
    for keyword, value in given.items():
        if keyword not in _BY_KEYWORD:
            _merge(keywords, {keyword: value})
        elif value is not None:
            flag, kind, alias = _BY_KEYWORD[keyword]
            try:
                outcome = alias.convert(_typed(value, kind))
            except SettingsError as error:
                raise SettingsError(f"{flag} {error}") from None
            _merge(keywords, outcome.keywords)
            notes += [f"{flag} {outcome.note}"] if outcome.note else []
    _count_ranks(keywords)
    if keywords.get("attention_backend") == "flashinfer" and keywords.get("dtype") == "float32":
        keywords["attention_backend"] = "auto"
        notes.append("--attention-backend flashinfer does not run float32, so auto chooses")
    return Translation(keywords, notes)


def _typed(value: Any, kind: str) -> Any:
    """Check a value against its flag's kind. A number may be given as text."""
    types, wanted = {
        "": ((bool,), "true or false"),
        "N": ((int,), "an integer"),
        "X": ((float, int), "a number"),
        "JSON": ((dict,), "a JSON object"),
    }.get(kind, ((type(value),), ""))
    if isinstance(value, str) and kind in ("N", "X"):
        with suppress(ValueError):
            value = types[0](value)
    if type(value) not in types:
        raise SettingsError(f"takes {wanted}, not {value!r:.40}")
    return value


def _merge(keywords: Keywords, more: Keywords) -> None:
    for keyword, value in more.items():
        old = keywords.pop(keyword, None)  # so that the order stays that of the last mention
        both_objects = isinstance(old, dict) and isinstance(value, dict)
        keywords[keyword] = old | value if both_objects else value


def _count_ranks(keywords: Keywords) -> None:
    """Replace vLLM's parallel sizes, which multiply, by ours, where `dp` and `ep` divide `tp`."""
    order = list(keywords)

    def take(theirs: str, ours: str) -> Any:
        """Remove their value, and return it unless ours came later."""
        is_overridden = theirs in order and ours in order[order.index(theirs) :]
        value = keywords.pop(theirs, None)
        if type(value) is int and value < 1:
            raise SettingsError(f"{flag_of(theirs)} must be at least 1, not {value}")
        return None if is_overridden else value

    tensor, data = take("tensor_parallel_size", "tp"), take("data_parallel_size", "dp")
    if data:
        keywords["dp"] = data
    if tensor or (data and "tp" not in keywords):
        keywords["tp"] = (tensor or 1) * (data or 1)
    if take("enable_expert_parallel", "ep"):
        keywords["ep"] = keywords.get("tp", 1)
