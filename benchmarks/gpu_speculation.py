"""What a cycle of speculation costs on a GPU, in plain steps, with and without overlap.

The heads have real shapes and random weights. Those are hardly ever right, so this counts cycles
and not tokens: speculation pays where the accept length is above the cost.
"""

import statistics
from collections.abc import Iterator

from gpu_figures import Figure
from gpu_models import CONFIGS, Run, checked, folder_of

_MODEL, _STREAMS, _PROMPT, _ANSWER = "Llama-3.1-8B", (1, 16), 128, 256
_DFLASH = CONFIGS[_MODEL] | {  # the sizes of z-lab/Qwen3-8B-DFlash-b16
    "num_hidden_layers": 5,
    "intermediate_size": 12_288,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 0},
}
_TREE = {"speculative_steps": 5, "speculative_topk": 4, "speculative_tokens": 8}
_HEADS = {"EAGLE-3 (5, 4, 8)": (CONFIGS["EAGLE-3"], _TREE), "DFlash, block of 16": (_DFLASH, {})}


def cycles(bandwidth: float) -> Iterator[Figure]:
    with checked(_MODEL, max_total_tokens=16_384) as run:
        plain = {streams: _step_seconds(run, streams) for streams in _STREAMS}
    for name, (config, flags) in _HEADS.items():
        seconds = {}
        with folder_of(config) as head:
            draft = flags | {"speculative": head, "speculative_adaptive": False}
            with checked(_MODEL, max_total_tokens=16_384, **draft) as run:
                for drains in False, True:
                    run.llm._engine._speculator.drains = drains
                    seconds[drains] = {streams: _step_seconds(run, streams) for streams in _STREAMS}
        for streams, step in plain.items():
            cycle, drained = seconds[False][streams], seconds[True][streams]
            beside = f"{drained / step:.2f} without overlap; a step is {1e3 * step:.2f} ms"
            yield Figure(f"8B × {streams}, a cycle of {name}", cycle / step, "steps", beside)


def _step_seconds(run: Run, streams: int) -> float:
    """The median time of a decode step or a cycle. The first token's time is taken off."""

    def elapsed(answer: int) -> float:
        return streams * answer / run.rate(streams, _PROMPT, answer, temperature=0)

    run.warm_up(streams, _PROMPT, 32)
    times, load = [], run.llm._engine.load
    for _ in range(3):
        first, before = elapsed(1), load().verified
        decoding = elapsed(_ANSWER) - first
        times.append(decoding / ((load().verified - before) / streams or _ANSWER - 1))
    return statistics.median(times)
