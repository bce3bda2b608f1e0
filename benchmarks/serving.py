"""What serving costs: HTTP beside `LLM.generate`, the cache, idling, memory and the text path.

    python benchmarks/serving.py [MODEL] [--streams 1 16] [--only throughput] [FLAG=VALUE ...]

Each FLAG=VALUE is an engine flag, such as quantization=int4 or device=cuda. A MODEL such as
dummy:Llama-3.1-8B has random weights of that shape and a made-up tokenizer. Needs Linux.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tokenizers
import uvloop

from whimbrel import LLM, SamplingParams
from whimbrel.bench.client import Client
from whimbrel.bench.load import complete, fresh_prompt, run_load
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.request import EngineOutput
from whimbrel.frontend.processor import InputProcessor

PROMPT_TOKENS, ANSWER_TOKENS = 32, 128
# So small that the engine is never what a stream waits for.
TINY = {
    "model_type": "llama",
    "vocab_size": 10_000,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 4096,
}


class Server:
    def __init__(self, model: str, flags: dict, process: subprocess.Popen, url: str) -> None:
        self.model, self.flags, self.client = model, flags, Client(url)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        self._folders = [Path(f"/proc/{pid}") for pid in (process.pid, *children.split())]

    def cpu_seconds(self) -> list[float]:
        """The CPU time of the HTTP process, and then of the engine's."""
        stats = [(each / "stat").read_text().rpartition(")")[2].split() for each in self._folders]
        return [(int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK") for stat in stats]

    def resident_mib(self) -> float:
        pages = sum(int((each / "statm").read_text().split()[1]) for each in self._folders)
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def load(self, prompts: list, max_tokens: int, concurrency: int):
        return uvloop.run(run_load(self.client, self.model, prompts, max_tokens, concurrency))

    def complete(self, prompt: list[int], max_tokens: int):
        return uvloop.run(complete(self.client, self.model, prompt, max_tokens))


def whimbrel(command: str, model: str, flags: dict) -> list[str]:
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return [sys.executable, "-m", "whimbrel", command, model, *words]


@contextmanager
def serving(model: str, flags: dict) -> Iterator[Server]:
    command = [*whimbrel("serve", model, flags), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = []
            while not (line := process.stderr.readline()).startswith("ready"):
                log.append(line or sys.exit("".join(log)))
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield Server(model, flags, process, line.split()[-1])
        finally:
            process.terminate()


@contextmanager
def dummy(config: dict) -> Iterator[str]:
    """A folder for load_format=dummy, in which every token is a word that must be decoded."""
    words = {f"Ġw{token}": token for token in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        tokenizer.save(f"{folder}/tokenizer.json")
        yield folder


def fresh_ids(count: int) -> list[int]:
    return random.choices(range(100, 10_000), k=count)


def report(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def throughput(server: Server, arguments: argparse.Namespace) -> None:
    """HTTP beside `LLM.generate`, in alternating runs so that a noisy neighbour slows both."""
    params = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True)
    with LLM(server.model, **server.flags) as llm:
        for streams in arguments.streams:
            direct, served = [], []
            for _ in range(1 + arguments.rounds):  # the first warms both up
                prompts = [fresh_ids(PROMPT_TOKENS) for _ in range(streams)]
                started = time.perf_counter()
                llm.generate(prompts, params, use_tqdm=False)
                direct.append(streams * ANSWER_TOKENS / (time.perf_counter() - started))
                served.append(server.load(prompts, ANSWER_TOKENS, streams).output_tokens_per_second)
            ours, theirs = statistics.median(served[1:]), statistics.median(direct[1:])
            figure = f"{ours:,.0f} / {theirs:,.0f} tokens/s = {ours / theirs:.0%}"
            what = f"Streaming HTTP over `LLM.generate`, {streams} at once"
            report(what, figure)


def ceiling(_: Server, __: argparse.Namespace) -> None:
    """What the HTTP process could carry with a core to itself, and an engine of any speed."""
    flags = {"load_format": "dummy", "device": "cpu", "threads": 1, "max_num_seqs": 256}
    with dummy(TINY) as folder, serving(folder, flags) as server:

        async def crowd() -> list:
            streams = (complete(server.client, folder, fresh_ids(8), 512) for _ in range(256))
            return await asyncio.gather(*streams)

        before = server.cpu_seconds()[0]
        # Chunks are counted, since tokens that arrive together share one.
        chunks = sum(len(stream.arrivals) for stream in uvloop.run(crowd()))
        rate = chunks / (server.cpu_seconds()[0] - before)
    what = "Streamed chunks for each CPU second of the HTTP process, 256 streams"
    report(what, f"{rate:,.0f}")


def second_turn(server: Server, _: argparse.Namespace) -> None:
    conversation = fresh_ids(2000)
    turns = [server.complete(conversation + fresh_ids(more), 1) for more in (0, 24)]
    first, second = (turn.arrivals[0] - turn.sent for turn in turns)
    figure = f"{1000 * first:,.0f} / {1000 * second:,.0f} ms = {first / second:.0f}×"
    report("First turn over second, after 2,000 tokens", figure)


def long_prompt(server: Server, _: argparse.Namespace) -> None:
    streams = []
    beside = threading.Thread(target=lambda: streams.append(server.complete(fresh_ids(8), 256)))
    beside.start()
    time.sleep(0.1)
    long = server.complete(fresh_ids(3000), 1)
    beside.join()
    wait, gap = long.arrivals[0] - long.sent, max(streams[0].gaps)
    figure = f"{1000 * gap:,.0f} / {1000 * wait:,.0f} ms = {gap / wait:.0%}"
    report("A stream's worst gap over a 3,000-token prompt's wait", figure)


def idle(server: Server, _: argparse.Namespace) -> None:
    time.sleep(1)
    before = sum(server.cpu_seconds())
    time.sleep(10)
    share = (sum(server.cpu_seconds()) - before) / 10
    report("An idle server", f"{share:.1%} of a core")


def memory(server: Server, _: argparse.Namespace) -> None:
    """Growth of resident memory, after a first round of requests has filled the KV cache."""
    with serving(server.model, server.flags | {"max_total_tokens": 4096}) as small:
        sizes = []
        for _round in range(2):
            small.load([fresh_ids(16) for _ in range(1000)], 4, 32)
            sizes.append(small.resident_mib())
    growth = sizes[1] / sizes[0] - 1
    figure = f"{sizes[0]:,.0f} → {sizes[1]:,.0f} MiB = {growth:+.1%}"
    report("Memory over a second round of 1,000 requests", figure)


def text(server: Server, _: argparse.Namespace) -> None:
    processor = InputProcessor(open_checkpoint(server.model, "dummy"))

    def costs(words: int) -> tuple[float, float]:
        source, started = fresh_prompt(words), time.perf_counter()
        prompt = processor.prompt(source, 2 * words)
        encoded = time.perf_counter()
        (answer,) = processor.request_states(prompt, SamplingParams(stop=["time and tide"]))
        for token in prompt.tokens:
            answer.feed(EngineOutput(0, [token], 0))
            answer.read()
        return (encoded - started) / words, (time.perf_counter() - encoded) / words

    short, long = (zip(*(costs(n) for _ in range(3)), strict=True) for n in (2_000, 20_000))
    for work, few, many in zip(("Tokenising", "Detokenising"), short, long, strict=True):
        figure = f"{1e6 * min(many):.2f} / {1e6 * min(few):.2f} µs = {min(many) / min(few):.2f}"
        what = f"{work} a token of 20,000 over one of 2,000"
        report(what, figure)


def main() -> None:
    every = (throughput, ceiling, second_turn, long_prompt, idle, memory, text)
    parts = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="MODEL | FLAG=VALUE")
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=9, help="of throughput; the median counts")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    models = [word for word in arguments.words if "=" not in word]
    pairs = (word.split("=", 1) for word in arguments.words if "=" in word)
    # A pool of a set size leaves room for a second engine beside the server's.
    flags = {"max_total_tokens": max(16_384, 256 * max(arguments.streams))}
    flags |= {name: int(value) if value.isdigit() else value for name, value in pairs}
    model = models[0] if models else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with ExitStack() as stack:
        if model.startswith("dummy:"):
            from gpu_models import CONFIGS  # which needs PyTorch

            model = stack.enter_context(dummy((CONFIGS | {"tiny": TINY})[model[len("dummy:") :]]))
            flags["load_format"] = "dummy"
        # Many random layers amplify the rounding of inputs to FP8.
        amplified = flags.get("load_format") == "dummy" and "fp8" in flags.values()
        check = whimbrel("check", model, flags | ({"tolerance": 13} if amplified else {}))
        if subprocess.run(check, stdout=sys.stderr).returncode:
            sys.exit("the engine's results are wrong, so nothing is timed")
        server = stack.enter_context(serving(model, flags))
        print("| What | Measured |\n|---|---|")
        for name in arguments.only:
            parts[name](server, arguments)


if __name__ == "__main__":
    main()
