"""The engines that `cpu.py` times. A call does one piece of work, and gives tokens per second."""

import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from whimbrel import LLM
from whimbrel.bench.model import Timer


class Work(NamedTuple):
    title: str
    streams: int
    prompt: int  # tokens in each stream
    steps: int  # of decoding; with none, the prompt is what is timed


class Whimbrel:
    """Runs `LLM.generate`, with sampling and detokenising, on fresh prompts every time."""

    name = "whimbrel"

    def __init__(self, model: str, quantization: str | None, threads: int) -> None:
        # A budget that takes all 16 prompts at once, so that no prefill is timed as decode.
        flags = {"threads": threads, "max_num_batched_tokens": 2048, "prefix_cache": False}
        self.llm = LLM(model, device="cpu", quantization=quantization, **flags)

    def time(self, work: Work) -> float:
        timer = Timer(self.llm)
        return timer.decode(*work[1:]) if work.steps else timer.prefill(work.prompt)


class LlamaCpp:
    """Runs `llama_decode` alone, with its default settings: no sampling and no text."""

    name = "llama.cpp"
    BATCH = 512

    def __init__(self, path: Path, threads: int) -> None:
        import llama_cpp

        self._api, self._threads = llama_cpp, threads
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._batch = llama_cpp.llama_batch_init(self.BATCH, 0, 1)
        self._work = self._context = None

    def time(self, work: Work) -> float:
        streams, kept = range(work.streams), work.prompt if work.steps else 0
        if work != self._work:  # the prompts are read once, and every run goes back to them
            self._open(work)
            for stream in streams:
                self._read_prompt(stream, work.prompt)
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), -1, kept, -1)
        start = time.perf_counter()
        if not work.steps:
            self._read_prompt(0, work.prompt)
        for position in range(kept, kept + work.steps):
            self._decode([(stream, position, True) for stream in streams])
        return (work.streams * work.steps or work.prompt) / (time.perf_counter() - start)

    def _open(self, work: Work) -> None:
        if self._context:
            self._api.llama_free(self._context)
        options = self._api.llama_context_default_params()
        options.n_seq_max, options.n_ctx = work.streams, work.streams * (work.prompt + work.steps)
        options.n_batch = options.n_ubatch = self.BATCH
        options.n_threads = options.n_threads_batch = self._threads
        self._work, self._context = work, self._api.llama_init_from_model(self._model, options)

    def _read_prompt(self, stream: int, length: int) -> None:
        rows = [(stream, position, position == length - 1) for position in range(length)]
        for first in range(0, length, self.BATCH):
            self._decode(rows[first : first + self.BATCH])

    def _decode(self, rows: list[tuple[int, int, bool]]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (stream, position, wants_logits) in enumerate(rows):
            batch.token[row], batch.pos[row] = random.randrange(40_000), position
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, stream, wants_logits
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")


class IkLlamaCpp:
    """Runs its own benchmark programs, with run-time repacking and fused projections."""

    name = "ik_llama.cpp"

    def __init__(self, programs: Path, path: Path, threads: int) -> None:
        self._programs, self._common = programs.resolve(), ["-m", path.resolve(), "-t", threads]

    def time(self, work: Work) -> float:
        if work.streams > 1:
            context = work.streams * (work.prompt + work.steps)
            shape = ["-c", context, "-npp", work.prompt, "-ntg", work.steps, "-npl", work.streams]
            table = self._run("llama-batched-bench", "-rtr", "-mqkv", *shape)
            rows = [line.split("|") for line in table.splitlines() if line.startswith("|")]
            return float(rows[-1][[cell.strip() for cell in rows[0]].index("S_TG t/s")])
        shape = (
            ["-gp", f"{work.prompt},{work.steps}", "-p", 0] if work.steps else ["-p", work.prompt]
        )
        options = ["-rtr", 1, "-mqkv", 1, "-r", 1, "-n", 0, "-o", "json"]
        report = self._run("llama-bench", *options, *shape)
        return json.loads(report[report.index("[\n") :])[-1]["avg_ts"]

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(part) for part in (self._programs / program, *self._common, *arguments)]
        with tempfile.TemporaryDirectory() as folder:  # for the log that it leaves behind
            result = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", check=True
            )
        return result.stdout if program == "llama-bench" else result.stdout + result.stderr
