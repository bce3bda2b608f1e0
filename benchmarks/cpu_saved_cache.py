"""The saved prefix cache on a CPU: a long prompt after a restart, and what writing costs streams.

    python benchmarks/cpu_saved_cache.py restart|streams [--model NAME] [--tokens N] [--folder DIR]

`restart` times the first token in a new process: cold, with the files in the system's page cache,
and with them dropped from it. `streams` has one engine take turns with and without writing.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from unittest.mock import patch

from whimbrel import LLM, SamplingParams
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.request import Request
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.starting import start_engine
from whimbrel.tiers.store import PageStore

FLAGS = {"device": "cpu", "quantization": "int4"}
STREAMS, PROMPT_TOKENS = 4, 128


def prompt_of(tokens, seed=0):
    return random.Random(seed).choices(range(1000, 30000), k=tokens)


def answer_once(model, folder, tokens):
    """Return the seconds to the first token, the cached tokens, and eight tokens' logprobs."""
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=5, ignore_eos=True)
    with LLM(model, cache_dir=folder, **FLAGS) as llm:
        started = time.perf_counter()
        (first,) = llm.generate(prompt_of(tokens), SamplingParams(max_tokens=1), use_tqdm=False)
        seconds = time.perf_counter() - started
        (answer,) = llm.generate(prompt_of(tokens), params, use_tqdm=False)[0].outputs
    rows = [{id: score.logprob for id, score in row.items()} for row in answer.logprobs]
    return seconds, first.num_cached_tokens, rows


def restart(options, folder):
    def in_new_process():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(answer_once, options.model, folder, options.tokens).result()

    cold, _, expected = in_new_process()
    files = list(Path(folder).glob("*/*"))
    size = sum(path.stat().st_size for path in files)
    print(f"cold: {cold:.2f} s to the first token; {size / 1e9:.2f} GB saved", flush=True)
    for source in "the page cache", "the disk":
        for path in files if source == "the disk" else ():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        warm, cached, rows = in_new_process()
        if rows != expected:
            raise SystemExit("the result is wrong: the logprobs differ from the cold run's")
        times = f"{warm:.2f} s, {cold / warm:.1f} × sooner"
        print(f"from {source}: {times}, with {cached} cached tokens and the same bits", flush=True)


def streams(options, folder):
    """Streams decode while prompts evict unsaved pages, and then while the rest are saved."""
    sizes = {"max_total_tokens": 3072, "max_num_batched_tokens": 256}
    settings, ids = EngineSettings(cache_dir=folder, **FLAGS, **sizes), count()
    engine = start_engine(options.model, open_checkpoint(options.model), settings)
    store, saver = engine.transfers._link.store, engine.transfers._saver

    def add(tokens, **params):
        id = next(ids)
        engine.add(Request(id, prompt_of(tokens, id), SamplingParams(ignore_eos=True, **params)))
        return id

    def decode():
        for _ in range(8):
            engine.step()

    def prefill():
        id = add(PROMPT_TOKENS, max_tokens=1)
        while not any(output.request_id == id for output in engine.step()):
            pass

    def timed(work, writes):
        """A turn that writes ends only when the disk has all that it was given."""
        with ExitStack() as stack:
            if not writes:
                stack.enter_context(patch.object(PageStore, "disk_wants", lambda *_: False))
                stack.enter_context(patch.object(saver, "save_while_busy"))
            started = time.perf_counter()
            work()
            store.flush(60)
            seconds = time.perf_counter() - started
        if not writes:  # so that this turn earns no time for the next
            saver._last_lot = saver._last_lot._replace(started=saver._last_lot.started + seconds)
        return seconds

    def compare(name, work, turns):
        before = store._written_bytes
        pairs = [{it: timed(work, it) for it in (turn % 2, 1 - turn % 2)} for turn in range(turns)]
        without, with_ = (sum(pair[writes] for pair in pairs) for writes in (0, 1))
        error = statistics.stdev(pair[1] - pair[0] for pair in pairs) * turns**0.5 / without
        rate = (store._written_bytes - before) / with_ / 1e6
        cost = f"{with_ / without - 1:+.1%} ± {error:.1%}"
        print(f"{name}: {cost} of {without:.1f} s, writing {rate:.0f} MB/s", flush=True)

    with closing(engine):
        for _ in range(sizes["max_total_tokens"] // PROMPT_TOKENS):
            timed(prefill, False)
        running = [add(8, max_tokens=3000) for _ in range(STREAMS)]
        timed(decode, False)
        compare(f"{STREAMS} streams beside prompts that evict unsaved pages", prefill, 12)
        compare(f"{STREAMS} streams while ended prompts are saved", decode, 40)
        if engine.load().running != len(running) or engine.load().preemptions:
            raise SystemExit("the streams did not run throughout")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=["restart", "streams"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=8000, help="in the prompt of `restart`")
    parser.add_argument("--folder", help="on the disk to measure. Default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        {"restart": restart, "streams": streams}[options.case](options, folder)


if __name__ == "__main__":
    main()
