"""Whimbrel: a fast, small and reproducible LLM inference engine for CPUs and GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whimbrel.async_llm import AsyncEngineArgs, AsyncLLM
    from whimbrel.core.adapters import LoRARequest
    from whimbrel.core.errors import WhimbrelError
    from whimbrel.core.sampling import SamplingParams, StructuredOutputsParams
    from whimbrel.frontend.results import CompletionOutput, RequestOutput
    from whimbrel.llm import LLM, TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "LoRARequest",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "WhimbrelError",
]

# Loaded on first use, so that importing one kernel or printing the help costs nothing more.
_HOMES = {
    "LLM": "whimbrel.llm",
    "TextPrompt": "whimbrel.llm",
    "TokensPrompt": "whimbrel.llm",
    "AsyncLLM": "whimbrel.async_llm",
    "AsyncEngineArgs": "whimbrel.async_llm",
    "CompletionOutput": "whimbrel.frontend.results",
    "RequestOutput": "whimbrel.frontend.results",
    "LoRARequest": "whimbrel.core.adapters",
    "SamplingParams": "whimbrel.core.sampling",
    "StructuredOutputsParams": "whimbrel.core.sampling",
    "WhimbrelError": "whimbrel.core.errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("whimbrel")
        if name not in _HOMES:
            raise AttributeError(f"module 'whimbrel' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
