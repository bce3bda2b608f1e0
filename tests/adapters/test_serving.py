"""Adapters through the server and `whimbrel batch`."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import toy
from tests.support.adapters import adapted
from tests.support.serving import serving, whimbrel

PROMPT = list(range(40, 80))
FLAGS = "--dtype=float32", "--max-total-tokens=4096", "--threads=1"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a model and two adapters, and PEFT's next tokens for each."""
    root = tmp_path_factory.mktemp("served")
    (root / "m").mkdir()
    model = AutoModelForCausalLM.from_pretrained(toy.babbler(root / "m"), dtype=torch.float32)
    oracles = {name: adapted(model, root / name, seed)[1] for seed, name in enumerate("ab")}
    tokens = {
        name: oracle.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=8)[0, -8:].tolist()
        for name, oracle in (oracles | {"m": model}).items()
    }
    assert len(set(map(tuple, tokens.values()))) == 3
    return root, tokens


@pytest.fixture(scope="module")
def server(files):
    root, _ = files
    modules = f"a={root / 'a'}", json.dumps({"name": "b", "path": str(root / "b")})
    flags = "--enable-lora", "--max-cpu-loras=4", "--allow-runtime-lora-updating"
    with serving(root / "m", *FLAGS, *flags, "--lora-modules", *modules) as server:
        yield server
        assert "Traceback" not in server.log


def completion(model, **fields):
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    return {"model": model, "prompt": PROMPT} | greedy | fields


def tokens_of(server, model):
    return server.post("/v1/completions", **completion(model))["choices"][0]["token_ids"]


def test_the_model_chooses_the_adapter(files, server):
    assert {name: tokens_of(server, name) for name in "abm"} == files[1]
    listed = [(each.id, getattr(each, "parent", None)) for each in server.openai.models.list()]
    assert listed == [("m", None), ("a", "m"), ("b", "m")]
    assert server.post("/tokenize", model="a", prompt="hi")["count"]
    assert server.call("/v1/completions", completion("c")).status == 404


def test_every_api_takes_an_adapter(server):
    def texts(model):
        ask, messages = {"model": model}, [{"role": "user", "content": "Hello"}]
        openai, greedy = server.openai, {"extra_body": {"temperature": 0}}
        chat = openai.chat.completions.create(**ask, **greedy, messages=messages, max_tokens=16)
        response = openai.responses.create(**ask, **greedy, input=messages, max_output_tokens=16)
        message = server.anthropic.messages.create(
            **ask, **greedy, messages=messages, max_tokens=16
        )
        assert chat.model == response.model == message.model == model
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    (own,), (base,) = texts("a"), texts("m")
    assert own != base


def test_loading_and_unloading(files, server):
    root, tokens = files

    def load(name, path, **more):
        body = {"lora_name": name, "lora_path": str(root / path)} | more
        return server.call("/v1/load_lora_adapter", body).status

    assert load("new", "a") == 200
    assert [load("new", "b"), load("m", "b"), load("new", "m", load_inplace=True)] == [400] * 3
    assert tokens_of(server, "new") == tokens["a"]
    assert load("new", "b", load_inplace=True) == 200
    assert tokens_of(server, "new") == tokens["b"]
    unload = "/v1/unload_lora_adapter", {"lora_name": "new"}
    assert [server.call(*unload).status for _ in range(2)] == [200, 404]
    assert server.call("/v1/completions", completion("new")).status == 404


def test_a_running_request_keeps_its_adapter(files, server, tmp_path):
    shutil.copytree(files[0] / "a", tmp_path / "own")
    with (tmp_path / "own/adapter_config.json").open("a") as config:
        config.write("\n")  # so that it is not the adapter that another name has
    server.call("/v1/load_lora_adapter", {"lora_name": "own", "lora_path": str(tmp_path / "own")})
    shutil.rmtree(tmp_path / "own")
    body = completion("own", max_tokens=2000, stream=True)
    with closing(server.send("/v1/completions", body)) as connection:
        reply = connection.getresponse()
        assert server.call("/v1/unload_lora_adapter", {"lora_name": "own"}).status == 200
        lines = [line[6:] for line in reply if line.startswith(b"data: {")]
    tokens = [token for line in lines for token in json.loads(line)["choices"][0]["token_ids"]]
    expected = server.post("/v1/completions", **completion("a", max_tokens=2000))
    assert tokens == expected["choices"][0]["token_ids"]


@pytest.mark.slow
def test_nothing_is_loaded_without_the_flag(files):
    with serving(files[0] / "m", *FLAGS, "--lora-modules", f"a={files[0] / 'a'}") as server:
        body = {"lora_name": "b", "lora_path": str(files[0] / "b")}
        assert server.call("/v1/load_lora_adapter", body).status == 404
        assert server.call("/v1/unload_lora_adapter", {"lora_name": "a"}).status == 404


@pytest.mark.slow
def test_a_batch_resumes_only_with_the_same_adapters(files, tmp_path):
    root, tokens = files
    line = {"custom_id": "1", "url": "/v1/completions", "body": completion("own")}
    (tmp_path / "in").write_text(json.dumps(line))
    words = "batch", root / "m", "-i", tmp_path / "in", "-o", tmp_path / "out", *FLAGS
    assert whimbrel(*words, "--lora-modules", f"own={root / 'a'}").returncode == 0
    row = json.loads((tmp_path / "out").read_text())
    assert row["response"]["body"]["choices"][0]["token_ids"] == tokens["a"]
    assert "another model" in whimbrel(*words, "--lora-modules", f"own={root / 'b'}").stderr
