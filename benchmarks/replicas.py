"""The cache hits of two replicas behind SGLang's router, beside those of one server.

    python -m venv router && router/bin/pip install sglang-router
    python benchmarks/replicas.py router/bin/python [MODEL]

Conversations take their turns in a random order. Every answer must be the one server's, so the
model runs on the CPU. All processes listen on loopback only.
"""

import argparse
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

CONVERSATIONS, TURNS, AT_ONCE = 16, 4, 4
QUESTION_WORDS, ANSWER_TOKENS = 80, 8
SYSTEM = {"role": "system", "content": "You answer in few words."}
WORDS = "tide mud reed shore wind gull salt marsh crab sand wave creek dune fog rock bay".split()  # noqa: SIM905
LOOPBACK = "127.0.0.1"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Run(NamedTuple):
    chats: list[list[dict]]
    prompt_tokens: int
    cached_tokens: int


def call(port: int, path: str, body: dict | None = None) -> bytes:
    data, headers = body and json.dumps(body).encode(), {"content-type": "application/json"}
    request = urllib.request.Request(f"http://{LOOPBACK}:{port}{path}", data, headers)
    with DIRECT.open(request, timeout=300) as reply:
        return reply.read()


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(command: list[str], is_ready, **options) -> Iterator[int]:
    """Run a server on a free port, and yield that port once `is_ready` says so."""
    port = free_port()
    with subprocess.Popen([*command, f"--host={LOOPBACK}", f"--port={port}"], **options) as process:
        try:
            while process.poll() is None:
                time.sleep(0.2)
                with suppress(OSError):
                    if is_ready(port):
                        break
            else:
                sys.exit(f"{command[2]} did not start")
            yield port
        finally:
            process.kill()


def server(model: str, *more: str):
    flags = ["--device=cpu", "--quantization=int4", "--threads=1", "--log-level=warning", *more]
    command = [sys.executable, "-m", "whimbrel", "serve", model, "--served-model-name=m", *flags]
    return listening(command, lambda port: call(port, "/health"))


def router(python: str, policy: str, replicas: list[int]):
    def has_all(port: int) -> bool:
        workers = json.loads(call(port, "/workers"))["workers"]
        return sum(each["is_healthy"] for each in workers) == len(replicas)

    command = [python, "-m", "sglang_router.launch_router", f"--policy={policy}"]
    command += [f"--prometheus-host={LOOPBACK}", f"--prometheus-port={free_port()}"]
    command += ["--log-level=error", "--worker-urls"]
    command += [f"http://{LOOPBACK}:{port}" for port in replicas]
    return listening(command, has_all, env={"HF_HUB_OFFLINE": "1"})


def converse(port: int) -> Run:
    draws, usages = random.Random(0), []
    chats = [[SYSTEM] for _ in range(CONVERSATIONS)]

    def answer(chat: list[dict]) -> dict:
        body = {"model": "m", "messages": chat, "temperature": 0, "max_tokens": ANSWER_TOKENS}
        reply = json.loads(call(port, "/v1/chat/completions", body))
        chat.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        return reply["usage"]

    with ThreadPoolExecutor(AT_ONCE) as pool:
        for _ in range(TURNS):
            for chat in chats:
                question = " ".join(draws.choices(WORDS, k=QUESTION_WORDS))
                chat.append({"role": "user", "content": question})
            usages += pool.map(answer, draws.sample(chats, len(chats)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return Run(chats, sum(usage["prompt_tokens"] for usage in usages), cached)


def answers_of(port: int) -> int:
    lines = call(port, "/metrics").decode().splitlines()
    return int(
        sum(float(it.split()[-1]) for it in lines if it.startswith("whimbrel_requests_total"))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="An interpreter that has sglang-router.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with server(arguments.model) as port:
        alone = converse(port)
    print(f"one server: {alone.cached_tokens} of {alone.prompt_tokens} prompt tokens were cached")
    for policy in "cache_aware", "round_robin":
        with ExitStack() as stack:
            replicas = [stack.enter_context(server(arguments.model)) for _ in range(2)]
            routed = converse(stack.enter_context(router(arguments.python, policy, replicas)))
            shares = " and ".join(str(answers_of(port)) for port in replicas)
        if routed.chats != alone.chats:
            sys.exit(f"{policy}: the answers differ from one server's")
        kept = routed.cached_tokens / alone.cached_tokens
        print(f"{policy}: {kept:.1%} of those hits, with {shares} answers from the replicas")


if __name__ == "__main__":
    main()
