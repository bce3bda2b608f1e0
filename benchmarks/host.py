"""The host's share of a step: planning, filling inputs, collecting results and retiring.

    python benchmarks/host.py [decode] [choices]

It drives the real `Engine.step` with a tiny model on one CPU thread, and leaves out the time that
the model's ops take. Figures are CPU time, so other work on the machine matters little.
"""

import argparse
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import Any

from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.executor.starting import start_engine

VOCAB = 256
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 32768,
}
TIMED_STEPS = 128  # several pages, so that the steps at page borders count


class Stopwatch:
    """Collects the CPU milliseconds of each call to the functions that it wraps, by name."""

    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            started = time.thread_time()
            result = function(*arguments, **options)
            self.times[name].append(1e3 * (time.thread_time() - started))
            return result

        return timed


def open_engine(watch: Stopwatch, **flags: Any) -> Engine:
    settings = EngineSettings(device="cpu", threads=1, load_format="dummy", **flags)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        engine = start_engine(folder, open_checkpoint(folder, "dummy"), settings)
    record, scheduler = engine.ops.record, engine._scheduler
    engine.ops.record = lambda step: watch.wrap("device", record(step))
    for name in "add", "plan", "retire":
        setattr(scheduler, name, watch.wrap(name, getattr(scheduler, name)))
    engine.step = watch.wrap("step", engine.step)
    return engine


def new_request(id: int, prompt: list[int], tokens: int) -> Request:
    return Request(id, prompt, SamplingParams(max_tokens=tokens, ignore_eos=True, seed=id))


def step(engine: Engine, answers: dict[int, list[int]]) -> int:
    outputs = engine.step()
    for output in outputs:
        answers.setdefault(output.request_id, []).extend(output.tokens)
    return len(outputs)


def check_alone(engine: Engine, request: Request, answer: list[int]) -> None:
    """Assert that `request` gives the same answer with the engine to itself."""
    alone: dict[int, list[int]] = {}
    engine.add(request)
    while engine.busy:
        step(engine, alone)
    assert alone == {request.id: answer} and len(answer) == request.params.max_tokens


def decode(streams: int, steps_ahead: int) -> None:
    """Print the mean host time of a step of `streams` decodes, at about 1,024 tokens each."""
    watch, rng = Stopwatch(), random.Random(0)
    flags = {"max_num_seqs": streams, "max_num_batched_tokens": 8192, "max_model_len": 2048}
    engine = open_engine(watch, **flags)
    engine.ops.steps_ahead = steps_ahead
    prompts = [rng.choices(range(VOCAB), k=rng.randint(900, 1000)) for _ in range(streams)]
    requests = [new_request(id, prompt, TIMED_STEPS + 48) for id, prompt in enumerate(prompts)]
    answers: dict[int, list[int]] = {}
    for request in requests:
        engine.add(request)
    while len(answers) < streams or "device" not in watch.times:
        step(engine, answers)
    watch.times.clear()
    for _ in range(TIMED_STEPS):
        assert step(engine, answers) == streams
    assert len(watch.times["device"]) == TIMED_STEPS
    mean = {name: fmean(times) for name, times in watch.times.items()}
    while engine.busy:
        step(engine, answers)
    for request in requests[::64]:
        check_alone(engine, request, answers[request.id])

    host = mean["step"] - mean["device"]
    print(
        f"{streams:3} decodes, {steps_ahead} steps ahead: {host:.3f} ms a step "
        f"(plan {mean['plan']:.3f}, fill and collect {host - mean['plan'] - mean['retire']:.3f}, "
        f"retire {mean['retire']:.3f})"
    )


def choices(count: int = 64, length: int = 32_000) -> None:
    """Print what planning costs while `count` choices of one long prompt are read."""
    watch = Stopwatch()
    engine = open_engine(watch, max_num_seqs=count, max_total_tokens=4 * length)
    prompt = random.Random(0).choices(range(VOCAB), k=length)
    requests = [new_request(id, list(prompt), 2) for id in range(count)]
    answers: dict[int, list[int]] = {}
    for request in requests:
        engine.add(request)
    while engine.busy:
        step(engine, answers)
    plans, adding = list(watch.times["plan"]), sum(watch.times["add"])
    assert len(plans) < 1.2 * length / engine.capacity.step_tokens, "the prompt ran more than once"
    check_alone(engine, requests[-1], answers[count - 1])
    print(
        f"n={count} on {length:,} tokens: a plan takes {median(plans):.2f} ms in the median and "
        f"{max(plans):.1f} ms at most; queueing all choices takes {adding:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["decode", "choices"])
    cases = parser.parse_args().cases
    if "decode" in cases:
        for streams, steps_ahead in (1, 0), (16, 0), (256, 0), (256, 1):
            decode(streams, steps_ahead)
    if "choices" in cases:
        choices()


if __name__ == "__main__":
    main()
