"""Ranks start, listen, fail and end together."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import toy
from tests.support.serving import PATIENCE, children, is_alive, serving, until, whimbrel
from whimbrel import LLM, SamplingParams, WhimbrelError
from whimbrel.distributed.placement import Placement
from whimbrel.distributed.ranks import Place

FLAGS = "--device=cpu", "--dtype=float32", "--max-total-tokens=4096"
ENDLESS = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


def listening_addresses(pid):
    """The addresses on which a process listens, in the hexadecimal of /proc."""
    own = {str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def assert_all_end(pids):
    killed = time.monotonic()
    until(lambda: not any(map(is_alive, pids)))
    assert time.monotonic() - killed < 15


@pytest.mark.parametrize("victim", ["busy follower", "idle follower", "server"])
def test_a_killed_rank_ends_everything(folder, victim):
    with serving(folder, *FLAGS, "--tp=2") as server:
        follower, _ = children(server.engine_pid)  # the second runs grammars
        for pid in server.engine_pid, follower:
            assert listening_addresses(pid) == {"0100007F"}
        if busy := victim == "busy follower":
            connection = server.send("/v1/completions", ENDLESS)
            until(lambda: server.metric("requests_running"))
        os.kill(server.process.pid if victim == "server" else follower, signal.SIGKILL)
        if busy:
            assert connection.getresponse().status >= 500
        assert_all_end([server.process.pid, server.engine_pid, follower])
        assert victim == "server" or "another rank has ended" in server.log
        assert "Traceback" not in server.log


def test_a_grammar_on_replicas_and_a_quiet_end(folder):
    with serving(folder, *FLAGS, "--tp=2", "--dp=2") as server:
        pids = [server.engine_pid, *children(server.engine_pid)]
        body = {"prompt": "a", "n": 4, "max_tokens": 40, "structured_outputs": {"regex": "[ab]{9}"}}
        for choice in server.post("/v1/completions", **body)["choices"]:
            assert len(choice["text"]) == 9 and not choice["text"].strip("ab")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert_all_end(pids)
        assert "ended" not in server.log


def test_python_gets_an_error_and_keeps_its_cores(folder):
    before, cores = set(children(os.getpid())), os.sched_getaffinity(0)
    with LLM(folder, device="cpu", tp=2, max_total_tokens=4096) as llm:
        odd = {"max_tokens": np.int64(3), "temperature": np.float32(0.5), "ignore_eos": 1}
        odd |= {"stop_token_ids": range(1), "seed": np.uint8(1)}
        assert len(llm.generate(np.arange(3), SamplingParams(**odd))[0].outputs[0].token_ids) == 3
        with pytest.raises(WhimbrelError, match="cannot be sent to the other ranks"):
            llm.generate([[1]] * 4, SamplingParams(top_k=10**30))
        stream = llm.stream([1], SamplingParams(max_tokens=2000, ignore_eos=True))
        next(stream)
        assert os.sched_getaffinity(0) == cores
        (follower,) = set(children(os.getpid())) - before
        os.kill(follower, signal.SIGKILL)
        for attempt in (lambda: list(stream)), (lambda: llm.generate([1])):
            with pytest.raises(WhimbrelError, match="another rank has ended"):
                attempt()
    assert not is_alive(follower)


def test_the_end_of_a_forked_child_leaves_the_ranks_alone(folder):
    program = f"""
import os, sys
from whimbrel import LLM, SamplingParams
llm, params = LLM({str(folder)!r}, device="cpu", tp=2), SamplingParams(seed=0)
(before,) = llm.generate([[1]], params)
if not os.fork():
    sys.exit()
os.wait()
assert llm.generate([[1]], params)[0].outputs[0].text == before.outputs[0].text
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE)


def test_a_request_that_cannot_be_sent_fails_only_its_own_thread(folder):
    params = SamplingParams(max_tokens=300, ignore_eos=True, seed=0)
    with LLM(folder, device="cpu", tp=2, max_total_tokens=4096) as llm:
        (alone,) = llm.generate([[1]], params)
        stream = llm.stream([1], params)
        first = next(stream)
        with ThreadPoolExecutor() as pool, pytest.raises(WhimbrelError, match="cannot be sent"):
            pool.submit(llm.generate, [[1]], SamplingParams(top_k=10**30)).result()
        assert first + "".join(stream) == alone.outputs[0].text


def test_a_failed_start_gives_pytorch_its_threads_back(folder, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with pytest.raises(WhimbrelError, match="no MTP layer"):
        LLM(folder, device="cpu", tp=2, speculative="mtp")
    assert torch.get_num_threads() == 2


def on_two_nodes(*commands):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    nodes = [
        subprocess.Popen([*launcher, f"--node-rank={rank}", "-m", "whimbrel", *words], **options)
        for rank, words in enumerate(commands)
    ]
    try:
        return [(*node.communicate(timeout=2 * PATIENCE), node.returncode) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.slow
def test_two_torchrun_nodes(folder, tmp_path):
    body = {"prompt": "Once", "max_tokens": 30, "temperature": 0, "logprobs": 0}
    line = {"custom_id": "a", "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    command = ["batch", folder, *FLAGS, "-i", tmp_path / "in", "-o"]
    assert whimbrel(*command, tmp_path / "one").returncode == 0
    for _, errors, status in on_two_nodes(*[[*command, tmp_path / "two", "--tp=2"]] * 2):
        assert status == 0, errors
    with_nothing_left = on_two_nodes(*[[*command, tmp_path / "two", "--tp=2"]] * 2)
    assert [status for *_, status in with_nothing_left] == [0, 0]
    one, two = (
        json.loads((tmp_path / name).read_text())["response"]["body"]["choices"][0]
        for name in ("one", "two")
    )
    assert two["text"] == one["text"]
    expected = pytest.approx(one["logprobs"]["token_logprobs"], abs=1e-3)
    assert two["logprobs"]["token_logprobs"] == expected


@pytest.mark.slow
def test_nodes_with_different_flags(folder):
    command = ["generate", folder, "a", *FLAGS, "--tp=2"]
    for _, errors, status in on_two_nodes(command, [*command, "--dp=2"]):
        assert status and "dp is 2 here, but 1 on rank 0" in errors


def test_cores_are_dealt_out_by_numa_node(tmp_path, monkeypatch, caplog):
    for cpu in range(8):  # two nodes whose cores alternate, with two threads to a core
        path = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (path / f"node{cpu % 2}").mkdir(parents=True)
        (path / "topology").mkdir()
        (path / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    first, second = (Placement(Place(at, 2), tmp_path) for at in range(2))
    assert (first.cpus, second.cpus, first.threads) == ({0, 2, 4, 6}, {1, 3, 5, 7}, 2)

    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    with first.held():
        assert "cannot have their own cores: Operation not permitted" in caplog.text
