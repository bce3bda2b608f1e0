"""A soak: 16 ordinary streams, beside every kind of request that could hurt them or the server.

    python benchmarks/soak.py [--minutes 20] [--only KIND ...] [--skip KIND ...]

It starts its own servers on loopback, with one thread each: a tiny random Llama with SmolLM2's
tokenizer, and whisper-tiny for the `audio` kind. It fails unless every ordinary answer has the bits
that it has alone, no stream pauses for 1 s or five times the quiet run's longest pause, no page is
leaked, and the servers' resident memory ends within 5% of its level after the warm-up. The warm-up
is the first tenth of the time. Both it and the rest end with a whole round of the kinds, so a short
run takes longer than was asked. Needs Linux.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import uvloop
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from soak_kinds import COMPLETIONS, KINDS, NAN_TOKEN, Target, stalled_upload

from whimbrel.bench.client import ServerError, joined

TOKENIZER, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
STREAMS, VOCABULARY, WIDTH, CONTEXT = 16, 49152, 32, 8192
QUIET_SECONDS, REST_SECONDS = 5, 0.5  # a stream rests between its answers, to spare the CPU
GAUGES = "kv_pages_in_use", "requests_running", "requests_waiting", "request_memory_bytes"


def write_model(folder: Path) -> None:
    """Write a seeded Llama of one layer. The embedding of `NAN_TOKEN` is not a number."""
    rng, layer = np.random.default_rng(0), "model.layers.0"
    rows = {"model.embed_tokens": VOCABULARY, "lm_head": VOCABULARY}
    rows |= {f"{layer}.self_attn.{name}_proj": WIDTH for name in "qkvo"}
    rows |= {f"{layer}.mlp.{name}_proj": WIDTH for name in ("gate", "up", "down")}
    tensors = {name: rng.standard_normal((it, WIDTH), np.float32) / 4 for name, it in rows.items()}
    norms = "model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"
    tensors |= {name: np.ones(WIDTH, np.float32) for name in norms}
    tensors["model.embed_tokens"][NAN_TOKEN] = np.nan
    tensors["lm_head"][NAN_TOKEN] = 0  # so that no greedy answer holds it
    save_file({f"{name}.weight": it for name, it in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "eos_token_id": 2}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "max_position_embeddings": CONTEXT}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)


@contextmanager
def serving(model: str, log: Path, *flags: str) -> Iterator[Target]:
    command = [sys.executable, "-m", "whimbrel", "serve", model, "--port=0", "--device=cpu"]
    command += ["--threads=1", "--no-log-requests", *flags]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while not (ready := re.search(r"ready in .* at \S+:(\d+)\n", log.read_text())):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.2)
            yield Target(process.pid, int(ready[1]))
        finally:
            if process.poll() is not None:
                print(f"{model} has ended:\n{log.read_text()[-4000:]}", file=sys.stderr)
            process.kill()


class Streams:
    """The ordinary streams: their answers alone, and what has become of them since."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.alone: list[object] = []
        self.reset()

    def reset(self) -> None:
        self.outcomes = Counter[str]()
        self.gaps = defaultdict[str, float](float)  # the longest, by the kind that was running
        self.first_token = 0.0
        self.kinds = [(0.0, "nothing")]  # when each began

    async def answer(self, index: int) -> object:
        body = {"prompt": [1000 + index] * (3 + 5 * index), "max_tokens": 48, "logprobs": 0}
        body |= {"temperature": 0, "ignore_eos": True, "stream": True}
        started = time.perf_counter()
        pieces = await self._target.client.send(COMPLETIONS, body)
        self.first_token = max(self.first_token, pieces[0][0] - started)
        for (earlier, _), (later, _) in pairwise(pieces):
            _, kind = self.kinds[bisect(self.kinds, ((earlier + later) / 2,)) - 1]
            self.gaps[kind] = max(self.gaps[kind], later - earlier)
        events = [json.loads(it) for it in re.findall(rb"data: (\{.*)", joined(pieces))]
        if "error" in events[-1]:
            raise ServerError(events[-1]["error"]["message"])
        scores = [event["choices"][0]["logprobs"] for event in events]
        return [
            pair for it in scores for pair in zip(it["tokens"], it["token_logprobs"], strict=True)
        ]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Repeat all the streams during the block."""
        over = asyncio.Event()

        async def repeat(index: int) -> None:
            await asyncio.sleep(REST_SECONDS * index / STREAMS)
            while not over.is_set():
                try:
                    is_same = await self.answer(index) == self.alone[index]
                    self.outcomes["same" if is_same else "different"] += 1
                except ServerError as error:
                    self.outcomes[f"failed beside {self.kinds[-1][1]}: {error}"] += 1
                await asyncio.sleep(REST_SECONDS)

        async with asyncio.TaskGroup() as tasks:
            for index in range(STREAMS):
                tasks.create_task(repeat(index))
            yield
            over.set()


async def leftovers(targets: list[Target]) -> Counter[str]:
    """What the servers still hold, once they have had 20 s to become idle."""
    for _ in range(10):
        await asyncio.sleep(2)
        held = Counter[str]()
        for target in targets:
            text = joined(await target.client.send("/metrics")).decode()
            for name, value in re.findall(rf"^whimbrel_({'|'.join(GAUGES)}) (.*)", text, re.M):
                held[name] += int(float(value))
        if not held.total():
            break
    return held


def resident_mib(targets: list[Target]) -> float:
    pages = 0
    for pid in (pid for target in targets for pid in target.processes()):
        with suppress(OSError):  # a grammar's process may have ended
            pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


async def soak(text: Target, sound: Target | None, names: list[str], seconds: float) -> bool:
    streams, targets = Streams(text), [text, sound] if sound else [text]
    streams.alone = [await streams.answer(index) for index in range(STREAMS)]
    async with streams.running():
        await asyncio.sleep(QUIET_SECONDS)
    quiet, replies, stalls = max(streams.gaps.values()), defaultdict(Counter), Counter()
    streams.reset()

    async def stall() -> None:
        while True:
            stalls[await stalled_upload(text)] += 1

    async def run_round() -> None:
        for name in names:
            streams.kinds.append((began := time.perf_counter(), name))
            statuses = Counter(await KINDS[name].run(sound if name == "audio" else text))
            replies[name] += statuses
            took = f"{time.perf_counter() - began:.1f} s, {resident_mib(targets):.0f} MiB"
            print(f"{name}: {dict(statuses)} in {took}", file=sys.stderr)

    async def disturb(until: float) -> tuple[Counter[str], float]:
        """Run one round or more. Return the leftovers and the memory afterwards."""
        stalling = asyncio.create_task(stall())
        async with streams.running():
            await run_round()
            while time.monotonic() < until:
                await run_round()
        stalling.cancel()
        return await leftovers(targets), resident_mib(targets)

    start = time.monotonic()
    _, warm = await disturb(start + seconds / 10)
    warm_seconds = time.monotonic() - start
    held, final = await disturb(start + seconds)

    wrong = {name: set(got) - KINDS[name].expected for name, got in replies.items()}
    for name, got in replies.items():
        note = "  UNEXPECTED" if wrong[name] else ""
        print(f"{name:18} worst gap {streams.gaps[name]:5.2f} s  statuses {dict(got)}{note}")
    worst, allowed = max(streams.gaps.values()), max(1, 5 * quiet)
    is_dropped = set(stalls) <= {408, 503}  # the second, to make room for `many_connections`
    verdicts = {
        f"same bits: {dict(streams.outcomes)}": set(streams.outcomes) == {"same"},
        f"worst gap: {worst:.2f} s, of {allowed:.2f} s allowed (quiet: {quiet:.3f} s); longest "
        f"wait for a first token: {streams.first_token:.2f} s": worst < allowed,
        f"left over: {dict(held)}": not held.total(),
        f"memory: {warm:.0f} MiB after {warm_seconds:.0f} s, {final:.0f} MiB after "
        f"{time.monotonic() - start:.0f} s ({final / warm - 1:+.1%})": final <= 1.05 * warm,
        f"stalled uploads, which must be dropped in 90 s: {dict(stalls)}": is_dropped,
        "each hostile request got an expected status": not any(wrong.values()),
    }
    for line, is_met in verdicts.items():
        print("ok  " if is_met else "FAIL", line)
    return all(verdicts.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND")
    parser.add_argument("--skip", nargs="+", choices=KINDS, default=[], metavar="KIND")
    args = parser.parse_args()
    names = [name for name in args.only if name not in args.skip]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        write_model(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        flags = f"--max-total-tokens={8 * CONTEXT}", "--max-num-seqs=64"
        text = stack.enter_context(serving(str(folder), folder / "text.log", *flags))
        sound = None
        if "audio" in names:
            sound = stack.enter_context(serving(WHISPER, folder / "sound.log", "--max-num-seqs=4"))
        passed = uvloop.run(soak(text, sound, names, 60 * args.minutes))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
