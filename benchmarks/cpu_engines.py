"""The engines that `cpu.py` times. A call does one piece of work, and gives tokens per second."""

import ctypes
import json
import random
import subprocess
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from whimbrel import LLM, SamplingParams
from whimbrel.bench.model import Timer

TOLERANCE = 0.2  # with other weights, the likeliest tokens' logprobs would differ by over 2


class Work(NamedTuple):
    title: str
    streams: int
    prompt: int  # tokens in each stream
    steps: int  # of decoding; with none, the prompt is what is timed


class Whimbrel:
    """Runs `LLM.generate`, with sampling and detokenising, on fresh prompts every time."""

    name = "whimbrel"

    def __init__(self, model: str, quantization: str | None, threads: int, **more: object) -> None:
        # A budget that takes all 16 prompts at once, so that no prefill is timed as decode.
        flags = {"threads": threads, "max_num_batched_tokens": 2048, "prefix_cache": False}
        self.llm = LLM(model, device="cpu", quantization=quantization, **flags, **more)

    def time(self, work: Work) -> float:
        timer = Timer(self.llm)
        return timer.decode(*work[1:]) if work.steps else timer.prefill(work.prompt)

    def check(self, peer: "LlamaCpp") -> None:
        """Assert that a peer with the very same weights gives the same logprobs, up to rounding."""
        prompt = list(range(100, 164))
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=20, ignore_eos=True)
        (answer,) = self.llm.generate([prompt], params, use_tqdm=False)[0].outputs
        logits = peer.logits([*prompt, *answer.token_ids])[len(prompt) - 1 : -1]
        totals = np.logaddexp.reduce(logits, axis=1, dtype=np.float64, keepdims=True)
        rows = zip(answer.logprobs, logits - totals, strict=True)
        errors = [abs(ours[id].logprob - theirs[id]) for ours, theirs in rows for id in ours]
        assert np.mean(errors) < TOLERANCE, f"logprobs differ by {np.mean(errors):.2f} on average"


class LlamaCpp:
    """Runs `llama_decode` alone: no sampling and no text."""

    name = "llama.cpp"
    FLAGS = ("-fa on", "-fa off")
    BATCH, WARM_UP = 512, 32

    def __init__(self, path: Path, flags: str, options: Namespace) -> None:
        import llama_cpp as api

        self._api, self._flags, self._threads = api, flags, options.threads
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._batch = api.llama_batch_init(self.BATCH, 0, 1)
        self._work = self._context = None

    def time(self, work: Work) -> float:
        if work != self._work:
            self._prepare(work)
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        if work.steps:
            self._api.llama_state_set_data(self._context, self._prompts, len(self._prompts))
        start = time.perf_counter()
        if not work.steps:
            self._read_prompt(0, self._tokens(work.prompt))
        for position in range(work.prompt, work.prompt + work.steps):
            tokens = enumerate(self._tokens(work.streams))
            self._decode([(stream, position, token, True) for stream, token in tokens])
        return (work.streams * work.steps or work.prompt) / (time.perf_counter() - start)

    def logits(self, tokens: list[int]) -> np.ndarray:
        """The logits after each of `tokens`: `[tokens, vocab]`."""
        self._open(1, len(tokens))
        self._decode([(0, position, token, True) for position, token in enumerate(tokens)])
        logits = self._api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(tokens), self._vocab)).copy()

    def close(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)

    def _prepare(self, work: Work) -> None:
        """Read the prompts once, and save the caches: a recurrent state cannot be cut back."""
        self._open(work.streams, work.prompt + work.steps)
        length = work.prompt if work.steps else self.WARM_UP
        for stream in range(work.streams):
            self._read_prompt(stream, self._tokens(length))
        self._prompts = (ctypes.c_uint8 * self._api.llama_state_get_size(self._context))()
        self._api.llama_state_get_data(self._context, self._prompts, len(self._prompts))
        self._work = work

    def _open(self, streams: int, length: int) -> None:
        if self._context:
            self._api.llama_free(self._context)
        options = self._api.llama_context_default_params()
        options.n_seq_max, options.n_ctx = streams, streams * length
        options.n_batch = options.n_ubatch = self.BATCH
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = self._flags == "-fa on"
        self._work, self._context = None, self._api.llama_init_from_model(self._model, options)

    def _tokens(self, count: int) -> list[int]:
        return random.choices(range(self._vocab), k=count)

    def _read_prompt(self, stream: int, tokens: list[int]) -> None:
        rows = [(stream, at, token, at == len(tokens) - 1) for at, token in enumerate(tokens)]
        for first in range(0, len(rows), self.BATCH):
            self._decode(rows[first : first + self.BATCH])

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (stream, position, token, wants_logits) in enumerate(rows):
            batch.token[row], batch.pos[row] = token, position
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, stream, wants_logits
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")


class IkLlamaCpp:
    """Runs its own benchmark programs, with fused projections.

    Its program for several streams gives them all the same tokens, and so the same experts.
    """

    name = "ik_llama.cpp"
    FLAGS = ("-mqkv -rtr", "-mqkv")  # repacking helps some formats and work, and slows others

    def __init__(self, path: Path, flags: str, options: Namespace) -> None:
        self._programs, self._flags = options.ik.resolve(), flags.split()
        self._common = ["-m", path.resolve(), "-t", options.threads]

    def time(self, work: Work) -> float:
        if work.streams > 1:
            context = work.streams * (work.prompt + work.steps)
            shape = ["-c", context, "-npp", work.prompt, "-ntg", work.steps, "-npl", work.streams]
            table = self._run("llama-batched-bench", *self._flags, *shape)
            rows = [line.split("|") for line in table.splitlines() if line.startswith("|")]
            return float(rows[-1][[cell.strip() for cell in rows[0]].index("S_TG t/s")])
        shape = (
            ["-gp", f"{work.prompt},{work.steps}", "-p", 0] if work.steps else ["-p", work.prompt]
        )
        flags = [word for flag in self._flags for word in (flag, 1)]
        report = self._run("llama-bench", *flags, "-r", 1, "-n", 0, "-o", "json", *shape)
        return json.loads(report[report.index("[\n") :])[-1]["avg_ts"]

    def close(self) -> None:
        pass

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(part) for part in (self._programs / program, *self._common, *arguments)]
        with tempfile.TemporaryDirectory() as folder:  # for the log that it leaves behind
            result = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", check=True
            )
        return result.stdout if program == "llama-bench" else result.stdout + result.stderr
