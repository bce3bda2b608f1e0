"""Calibration samples: text that the model generates, or the user's own."""

import logging
from collections.abc import Callable

import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.processor import InputProcessor
from whimbrel.llm import LLM
from whimbrel.text.chat import Chat

logger = logging.getLogger(__name__)

SAMPLES = 32
SAMPLE_TOKENS = 256
_MAX_TEXT_SAMPLES = 128
_BATCH_SIZE = 16

# Short prompts that spread the samples over many kinds of text.
_OPENINGS = (
    "The city was founded in",
    "She opened the door and",
    "In this paper, we",
    "Officials said on Tuesday that",
    "def ",
    "The species is found in",
    "Born in",
    "To solve the equation",
    "The album was released",
    "Here is how to",
    "During the war, the",
    "#include <",
    "The court held that",
    "I have been thinking about",
    "The team won",
    "Patients with",
    "La historia de",
    "Shares of the company",
    "The film tells the story of",
    "Die Geschichte der",
    "Energy is",
    '{"name": "',
    "今天",
    "The novel was",
)
_REQUESTS = (
    "Explain how something in nature works.",
    "Write a short story.",
    "Write a small program and explain it.",
    "Make up a word problem and solve it step by step.",
    "Tell me about an event in history.",
    "Draft an email to a colleague.",
    "Compare two ways to travel, in a table.",
    "Give me advice on learning a language.",
)


def from_text(checkpoint: Checkpoint, text: str, length: int) -> list[list[int]]:
    """Cut samples of up to `length` tokens from `text`, spread evenly if it is long."""
    processor = InputProcessor(checkpoint)
    if not processor.has_tokenizer:
        raise SettingsError("this model has no tokenizer.json, so it cannot calibrate on a text")
    tokens = processor.tokenizer.encode(text, special=False)
    if not text.strip():
        raise SettingsError("the calibration text is empty")
    if len(tokens) < SAMPLES * SAMPLE_TOKENS:
        logger.warning(
            "the calibration text has only %d tokens; %d or more give a better model",
            len(tokens),
            SAMPLES * SAMPLE_TOKENS,
        )
    lead = processor.tokenizer.encode("")[:1]  # a BOS, if the model expects one
    step = length - len(lead)
    starts = range(0, len(tokens), step)
    chosen = np.linspace(0, len(starts) - 1, min(len(starts), _MAX_TEXT_SAMPLES)).round()
    return [lead + tokens[starts[index] : starts[index] + step] for index in chosen.astype(int)]


def generate(
    model: str, checkpoint: Checkpoint, length: int, advance: Callable[[], object]
) -> list[list[int]]:
    """Have the model write `SAMPLES` samples of `length` tokens, the same in every run.

    `advance` is called after each.
    """
    prompts = [prompt[: length // 2] for prompt in _prompts(checkpoint)]
    samples = []
    # Only the CPU promises the same bits twice.
    with LLM(
        model, device="cpu", quantization="int8", max_model_len=length, max_num_seqs=_BATCH_SIZE
    ) as llm:
        for first in range(0, SAMPLES, _BATCH_SIZE):
            batch = prompts[first : first + _BATCH_SIZE]
            # Without min_p, one unlikely token sends a small model into nonsense for good.
            params = [
                SamplingParams(max_tokens=None, ignore_eos=True, min_p=0.01, seed=first + index)
                for index in range(len(batch))
            ]
            for prompt, result in zip(
                batch, llm.generate(batch, params, use_tqdm=False), strict=True
            ):
                samples.append([*prompt, *result.outputs[0].token_ids])
                advance()
    return samples


def _prompts(checkpoint: Checkpoint) -> list[list[int]]:
    processor = InputProcessor(checkpoint)
    if not processor.has_tokenizer:
        tokens = np.random.default_rng(0).integers(checkpoint.config["vocab_size"], size=SAMPLES)
        return [[int(token)] for token in tokens]

    def as_chat(request: str) -> list[int]:
        try:
            chat = Chat(messages=[{"role": "user", "content": request}])
            return processor.chat(chat, SAMPLE_TOKENS).tokens
        except RequestError:  # a base model has no template
            return processor.tokenizer.encode(request)

    return [*map(processor.tokenizer.encode, _OPENINGS), *map(as_chat, _REQUESTS)]
