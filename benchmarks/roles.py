"""A decode server and a prefill server, beside one server, while a long prompt arrives.

    python benchmarks/roles.py [MODEL]

Every engine has one thread, so the pair has twice the cores. The answers must be the same.
All processes listen on loopback only.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from replicas import LOOPBACK, call, free_port, server

PROMPT_TOKENS, STREAM_TOKENS, ROUNDS = 2000, 200, 3


def complete(port: int, prompt: list[int], tokens: int) -> tuple[float, list]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    reply = json.loads(call(port, "/v1/completions", body | {"logprobs": 1}))
    return time.perf_counter() - start, reply["choices"]


def one_round(port: int, seed: int) -> tuple[dict[str, float], list]:
    draw = random.Random(seed)
    first, second = (draw.choices(range(100, 20_000), k=PROMPT_TOKENS) for _ in range(2))
    runs = {"first token": complete(port, first, 1)}
    runs["stream alone"] = complete(port, first[:8], STREAM_TOKENS)
    with ThreadPoolExecutor() as pool:
        prompt = pool.submit(complete, port, second, 1)
        runs["stream beside a prompt"] = complete(port, second[:8], STREAM_TOKENS)
        runs["first token beside a stream"] = prompt.result()
    return {name: run[0] for name, run in runs.items()}, [run[1] for run in runs.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    with ExitStack() as stack:
        key = Path(stack.enter_context(tempfile.TemporaryDirectory()), "transfer.pem")
        command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=whimbrel"
        files = "-keyout", key, "-out", key
        subprocess.run([*command.split(), *files], check=True, capture_output=True)
        link = f"--transfer-address={LOOPBACK}:{free_port()}", f"--transfer-key={key}"
        stack.enter_context(server(model, "--role=prefill", *link))
        ports = [stack.enter_context(server(model, *it)) for it in (("--role=decode", *link), ())]
        rounds = [[one_round(port, seed) for port in ports] for seed in range(ROUNDS)]
    if any(pair[1] != one[1] for pair, one in rounds):
        raise RuntimeError("the pair's answers differ from the one server's")
    for name in rounds[0][0][0]:
        pair, one = (min(each[side][0][name] for each in rounds) for side in (0, 1))
        print(f"{name:30}{pair:6.2f} s with roles, {one:6.2f} s without: {pair / one:.2f}")


if __name__ == "__main__":
    main()
