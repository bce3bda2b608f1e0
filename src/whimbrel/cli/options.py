"""Arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from whimbrel.cli.files import read_text
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings

if TYPE_CHECKING:
    from whimbrel.llm import LLM

MODEL_HELP = "A Hugging Face name, a checkpoint folder or a .gguf file."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
ChatTemplate = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A Jinja or JSON file to use as the template.")
]
MaxTokens = Annotated[
    int | None, typer.Option(help="The longest answer. Default: the model's own, or no limit.")
]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")]
TopP = Annotated[float | None, typer.Option(help="Nucleus sampling. Default: the model's own.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
ServedName = Annotated[
    str | None, typer.Option(help="The model's name in requests. Default: MODEL as given.")
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="WHIMBREL_API_KEY", help="The server's API key.")
]

ENGINE_HELP = {
    "device": "Where the model runs. reference is the slow NumPy statement of every op.",
    "dtype": "float32 is the exact, slower mode.",
    "quantization": "Applied while loading a float checkpoint. Default: run what is stored.",
    "kv_cache_dtype": "fp8 halves the cache.",
    "indexer_dtype": "The keys of sparse attention's indexer. Default: fp8, or exact with float32.",
    "speculative": "ngram, mtp, or a draft model or EAGLE head.",
    "speculative_steps": "The most tokens to guess ahead.",
    "speculative_topk": "The branches at each step; 1 makes a chain.",
    "speculative_tokens": "The nodes of a tree that are verified, the root included.",
    "speculative_adaptive": "Guess only as deep as measured acceptance and cost make worthwhile.",
    "attention_backend": "The attention kernels of a GPU.",
    "max_model_len": "The context limit, in tokens. Default: the model's, if memory allows.",
    "max_total_tokens": "The size of the cache pool. Default: what memory allows.",
    "max_num_batched_tokens": "The token budget of one step.",
    "max_num_seqs": "The requests that may run at once.",
    "prefix_cache": "Reuse the cache of prompts that start alike.",
    "threads": "For each rank. Default: the physical cores that affinity and the cgroup allow.",
    "tp": "The number of ranks, each a process with a share of the model.",
    "dp": "Replicas of attention, each with its own requests and cache. It divides --tp.",
    "ep": "Groups of ranks that own different experts. It divides --tp.",
    "two_batch_overlap": "Compute half of a step while the other half travels to its experts.",
    "cpu_experts": "Keep routed experts in host memory, and run the rest on the GPU.",
    "load_format": "dummy makes random weights from config.json, for benchmarks.",
}

Flags = dict[str, Any]
"""Keywords for `EngineSettings` or `LLM`."""


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a flag for each field of `EngineSettings`, gathered in its `flags`."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.name != "flags"]
    added = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[field.type, typer.Option(help=ENGINE_HELP.get(field.name))],
        )
        for field in fields(EngineSettings)
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        flags = {each.name: arguments.pop(each.name) for each in added}
        if flags["tp"] == 1 or not arguments["model"]:
            command(**arguments, flags=flags)
            return
        from whimbrel.executor.starting import follow_if_asked, release_followers

        follow_if_asked(arguments["model"], settings := EngineSettings(**flags))
        command(**arguments, flags=flags)
        release_followers(settings)

    run.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in own + added}
    return run


def read_template(path: Path | None) -> str | None:
    source = None if path is None else read_text(path)
    if source == "":
        raise SettingsError(f"the chat template {path} is empty")
    return source


def open_llm(model: str, flags: Flags, chat_template: Path | None = None) -> "LLM":
    source = read_template(chat_template)
    from whimbrel.llm import LLM

    return LLM(model, chat_template=source, **flags)


def given(**values: Any) -> dict[str, Any]:
    """The flags that the user set."""
    return {name: value for name, value in values.items() if value is not None}
