"""`whimbrel serve A B C`: loading on first use, unloading, and one model's failure."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import ollama
import pytest

from tests.support import toy
from tests.support.serving import children, is_alive, serving_several, until, whimbrel
from tests.support.speech import BIRDS, WHISPER, needs_speech, sound_file, speech

GREEDY = {"prompt": "Hi", "max_tokens": 16, "temperature": 0, "logprobs": 0}
LONG = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folders(babbler_folder, tmp_path_factory):
    other = toy.babbler(tmp_path_factory.mktemp("other"), layers=1, context=2048)
    return {"a": babbler_folder, "b": other}


@pytest.fixture(scope="module")
def both(folders, tmp_path_factory):
    """A server with room for all. The weights of `broken` are cut short once it has started."""
    broken = shutil.copytree(folders["b"], tmp_path_factory.mktemp("broken") / "model")
    with serving_several(folders | {"broken": broken}, "--max-model-len=3000") as server:
        os.truncate(broken / "model.safetensors", 4096)
        yield server
        assert "Traceback" not in server.log


def loaded(server):
    return sorted(each.model for each in server.ollama.ps().models)


def unload(server, *names):
    for name in names:
        assert server.ollama.generate(name, keep_alive=0).done_reason == "unload"
    until(lambda: not children(server.process.pid))


def logprobs(server, name):
    reply = server.post("/v1/completions", model=name, **GREEDY)
    assert reply["model"] == name
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def start_stream(server, name):
    """Return a running answer, whose engine is paused, and that engine's process."""
    before = children(server.process.pid)
    connection = server.send("/v1/completions", LONG | {"model": name})
    (reply := connection.getresponse()).readline()
    (engine,) = set(children(server.process.pid)).difference(before)
    os.kill(engine, signal.SIGSTOP)
    return closing(reply), engine


def test_each_loads_on_first_use_and_answers_as_if_alone(both, babbler):
    unload(both, "a", "b")
    cards = json.loads(both.call("/v1/models").data)["data"]
    assert [(it["id"], it["max_model_len"]) for it in cards[:2]] == [("a", 3000), ("b", 2048)]
    assert both.call("/health").status == 200 and both.ollama.show("b").details.family == "llama"
    assert not children(both.process.pid)
    with ThreadPoolExecutor(4) as pool:
        a, b, *again = pool.map(lambda name: logprobs(both, name), "abab")
    assert again == [a, b] and b != a == logprobs(babbler, "m")
    assert loaded(both) == ["a", "b"] and len(children(both.process.pid)) == 2

    before = both.metric("generation_tokens_total", model_name="b")
    both.ollama.generate("b", "Hi", options={"num_predict": 3, "seed": 0}, keep_alive="50ms")
    until(lambda: both.metric("model_loaded") == 1)
    assert loaded(both) == ["a"]
    assert both.metric("generation_tokens_total", model_name="b") == before + 3


def test_a_request_must_name_a_model(both):
    for name, status, words in (None, 400, b"model is required"), ("c", 404, b"'a', 'b'"):
        reply = both.call("/tokenize", {"model": name, "prompt": "Hi"})
        assert reply.status == status and words in reply.data


def test_a_body_that_is_refused_loads_nothing(both):
    unload(both, "a", "b")
    for path in "/v1/completions", "/tokenize":
        assert both.call(path, {"model": "a", "prompt": "Hi", "n": 129}).status == 400
    assert not children(both.process.pid)


@pytest.mark.slow
def test_a_failure_stays_with_its_model(both):
    unload(both, "a", "b")
    wanted = logprobs(both, "a")
    with pytest.raises(ollama.ResponseError, match=r"'broken' could not be loaded: .*safetensors"):
        both.ollama.generate("broken", "Hi")
    stream, engine = start_stream(both, "b")
    with stream as reply:
        os.kill(engine, signal.SIGKILL)
        assert b"process has died" in reply.read()
    assert both.call("/health").status == 200 and loaded(both) == ["a"]
    assert logprobs(both, "a") == wanted != logprobs(both, "b")


@pytest.mark.slow
def test_a_model_in_the_way_finishes_its_answers_first(folders):
    with serving_several(folders, "--model-memory=400") as server, ThreadPoolExecutor() as pool:
        stream, engine = start_stream(server, "a")
        with stream as reply:
            second = pool.submit(logprobs, server, "b")
            until(lambda: "a: must make room for b" in server.log)
            third = pool.submit(logprobs, server, "a")
            assert children(server.process.pid) == [engine] and loaded(server) == ["a"]
            os.kill(engine, signal.SIGCONT)
            assert b'"finish_reason":"length"' in reply.read()
        assert second.result() != third.result()
        assert loaded(server) == ["a"] and not is_alive(engine)

        unload(server, "a")
        stream, engine = start_stream(server, "b")
        with stream as reply:
            server.process.terminate()
            until(lambda: "draining" in server.log)
            os.kill(engine, signal.SIGCONT)
            assert b'"finish_reason":"length"' in reply.read()
        assert server.process.wait(30) == 0 and not is_alive(engine)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_wait_for_room_holds_up_no_more_than_it_must(folders, tmp_path):
    large = toy.babbler(tmp_path, layers=16)
    models = {"a": large, "b": large, "small": folders["b"]}
    with serving_several(models, "--model-memory=850", "--dtype=float32") as server:
        stream, engine = start_stream(server, "a")
        with stream:
            with closing(server.send("/v1/completions", GREEDY | {"model": "b"})):
                until(lambda: server.metric("requests_waiting", model_name="b") == 1)
                assert logprobs(server, "small")
            until(lambda: server.metric("requests_waiting", model_name="b") == 0)
        os.kill(engine, signal.SIGCONT)
        until(lambda: "a: unloaded" in server.log)

        # Its answer is more than the sockets hold, and is never read.
        fields = {"model": "a", "n": 64, "max_tokens": 100, "logprobs": True, "top_logprobs": 20}
        chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "stream": True}
        with closing(server.send("/v1/chat/completions", chat | fields)) as connection:
            reply = connection.getresponse()
            assert "b: loading" not in server.log  # since its client had left
            assert logprobs(server, "b") and loaded(server) == ["b", "small"]
            assert reply.read().count(b'"finish_reason":"length"') == 64
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_an_engine_that_hangs_is_replaced(folders, tmp_path, monkeypatch):
    impatient = "from whimbrel.server import limits\nlimits.HANG_SECONDS = 3"
    (tmp_path / "sitecustomize.py").write_text(impatient)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving_several(folders) as server:
        stream, engine = start_stream(server, "a")
        with stream as reply:
            assert b"no progress" in reply.read()
        assert logprobs(server, "a") and not is_alive(engine)


@pytest.mark.slow
def test_a_load_that_hangs_is_ended(folders, tmp_path, monkeypatch):
    impatient = "from whimbrel.server import limits\nlimits.LOAD_HANG_SECONDS = 1"
    hangs = "import sys, time\ntime.sleep(600 * ('whimbrel.executor.worker' in sys.orig_argv))"
    (tmp_path / "sitecustomize.py").write_text(f"{impatient}\n{hangs}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving_several(folders) as server:
        reply = server.call("/v1/completions", GREEDY | {"model": "a"})
        assert reply.status == 503 and b"no progress" in reply.data
        assert not children(server.process.pid)


@pytest.mark.slow
def test_a_signal_ends_a_load(folders):
    with serving_several(folders, "--drain-timeout=0") as server:
        with closing(server.send("/v1/completions", GREEDY | {"model": "a"})) as connection:
            (engine,) = until(lambda: children(server.process.pid))
            server.process.terminate()
            assert connection.getresponse().status == 503
        assert server.process.wait(30) == 0 and not is_alive(engine)
        assert "Traceback" not in server.log and "could not be loaded" not in server.log


@pytest.mark.slow
def test_an_embedding_model_beside_a_chat_model(folders, tmp_path):
    from tests.support.pooling import texts, write_embedder

    write_embedder(tmp_path, "bert")
    with serving_several({"a": folders["a"], "e": tmp_path}) as server:
        client, inputs = server.ollama, texts(5, 9)
        assert client.show("e").capabilities == ["embedding"]
        data = server.post("/v1/embeddings", model="e", input=inputs)["data"]
        wanted = np.array([each["embedding"] for each in data])
        wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
        np.testing.assert_allclose(client.embed("e", inputs).embeddings, wanted, atol=1e-6)
        assert len(client.embed("e", texts(5000), dimensions=8).embeddings[0]) == 8
        with pytest.raises(ollama.ResponseError, match="past this model's limit"):
            client.embed("e", texts(5000), truncate=False)
        with pytest.raises(ollama.ResponseError, match="does not embed"):
            client.embed("a", "Hi")


@pytest.mark.slow
@needs_speech
def test_whisper_beside_a_model_that_fills_gaps(tmp_path):
    special = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    toy.actor(tmp_path, [["<|fim_middle|>", " + b", "<|fim_pad|>", "more"]], special=special)
    with serving_several({"code": tmp_path, "w": WHISPER}) as server:
        file = "a.wav", sound_file(speech(BIRDS))
        assert "winter" in server.openai.audio.transcriptions.create(model="w", file=file).text
        reply = server.ollama.generate("code", "x = a", suffix=";", options={"temperature": 0})
        assert (reply.response, reply.done_reason) == (" + b", "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["./absent"], "./absent: there is no file or folder"),
        (["--served-model-name", "x"], "one name for each of 2 models"),
        (["--served-model-name", "x", "x"], "two models have the name 'x'"),
        (["--revision=v1"], "--revision is for one MODEL"),
        (["--model-memory=100"], "raise --model-memory"),
        (["--device=cpu", "--model-memory=900", "--host-cache-size=1G"], "raise --model-memory"),
        ([f"--cache-dir={__file__}"], "cache_dir: cannot use"),
    ],
)
def test_a_mistake_ends_the_start(folders, words, complaint):
    result = whimbrel("serve", "--port=0", *folders.values(), *words)
    assert result.returncode == 1 and complaint in result.stderr.splitlines()[-1]
