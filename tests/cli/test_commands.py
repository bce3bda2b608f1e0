"""generate, chat, perplexity, bench and info, run as a user runs them."""

import json
import math
import re
import shutil
import socket

import pytest
import torch
import transformers

from tests.support import toy
from tests.support.serving import serving, whimbrel
from whimbrel import LLM
from whimbrel.cli.options import answer_params

TEXT = "Knots and ruffs — naïve 🐦\n" * 8


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    """A model that says how many messages the conversation has."""
    scripts = [["#1", "One", " message."], ["#2", "Two."], ["#3", "Three."]]
    system = "{{ messages[0].content if messages[0].role == 'system' }}"
    template = system + "{{ messages[-1].content }}#{{ messages | length }}"
    return toy.actor(tmp_path_factory.mktemp("actor"), scripts, template=template, context=64)


def test_generate_prints_only_the_answer_to_stdout(actor):
    result = whimbrel("generate", actor, "Hi")
    assert (result.returncode, result.stdout) == (0, "One message.\n")
    assert re.search(r"answer: 3 tokens at [\d.]+ tokens/s", result.stderr)
    assert whimbrel("generate", actor, "Hi", "--system=Be brief").stdout == "Two.\n"
    cut = whimbrel("generate", actor, "Hi #1", "--raw", "--max-tokens=1")
    assert cut.stdout == "One\n" and "cut at the length limit" in cut.stderr


def test_generate_answers_all_of_a_pipe(model):
    words = ["generate", model, "--temperature=0", "--max-tokens=8"]
    piped, given = whimbrel(*words, input=TEXT), whimbrel(*words, TEXT, input="Unread")
    assert (piped.returncode, piped.stdout) == (0, given.stdout)
    assert re.search(r"prompt: \d+ tokens", given.stderr)[0] in piped.stderr


@pytest.mark.parametrize(("text", "cause"), [("\n", "give a PROMPT"), ("naïve", "not valid UTF-8")])
def test_a_pipe_is_checked_before_the_model_is_opened(text, cause):
    result = whimbrel("generate", "./nowhere", input=text, encoding="latin-1")
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("config", "flags", "wanted"),
    [
        ({"max_new_tokens": 9}, {}, {"temperature": 0.2}),
        ({}, {"temperature": 1}, {"temperature": 1}),
        ({"temperature": 1.0}, {}, {"temperature": 1.0}),
        ({"top_p": 0.9}, {}, {"temperature": 1.0, "top_p": 0.9}),
        ({"do_sample": False}, {"seed": 3}, {"temperature": 0.0, "seed": 3}),
    ],
)
def test_answers_are_cool_unless_the_model_or_a_flag_says(tmp_path, capsys, config, flags, wanted):
    (toy.babbler(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    with LLM(tmp_path, threads=1) as llm:
        assert answer_params(llm, flags) == llm.default_params(**wanted)
        assert llm.default_params().temperature != 0.2
    shown = ", ".join(f"{name} {value}" for name, value in wanted.items())
    assert f"sampling: {shown}\n" in capsys.readouterr().err


def test_chat_keeps_the_conversation_and_survives_a_long_line(actor):
    lines = ["Hi", "", "x" * 99, "Again", "/clear", "Anew", "/exit", "Unread"]
    result = whimbrel("chat", actor, input="\n".join(lines))
    assert (result.returncode, result.stdout) == (0, "One message.\nThree.\nOne message.\n")
    assert "context limit of 64" in result.stderr


def test_chat_keeps_reasoning_out_of_the_history(tmp_path):
    scripts = [["#", "<think>", "Hm.", "</think>", "Yes."], ["+", "Only the answer."]]
    cue = "'#' if messages | length == 1 else '+' if messages[1].content == 'Yes.' else '#'"
    template = "{# <think> #}{{ messages[-1].content }}{{ " + cue + " }}"
    toy.actor(tmp_path, scripts, special=["<think>", "</think>"], template=template)
    result = whimbrel("chat", tmp_path, input="Hi\nAgain")
    assert result.stdout == "<think>Hm.</think>Yes.\nOnly the answer.\n"


def test_perplexity_is_that_of_transformers(model, tmp_path):
    (path := tmp_path / "text").write_text(TEXT, "utf-16", newline="\r\n")
    result = whimbrel("perplexity", model, path, "--context=64", "--dtype=float32")
    ids = toy.byte_tokenizer().encode(TEXT, add_special_tokens=False).ids
    windows = torch.tensor(ids[: len(ids) // 64 * 64]).view(-1, 64)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    wanted = math.exp(oracle(windows, labels=windows).loss.item())
    assert float(result.stdout.split()[-1]) == pytest.approx(wanted, rel=1e-3)


def test_divergence_is_that_of_transformers(model, tmp_path):
    (path := tmp_path / "text").write_text(TEXT)
    other = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = toy.byte_tokenizer().encode(TEXT, add_special_tokens=False).ids
    windows = torch.tensor(ids[: len(ids) // 64 * 64]).view(-1, 64)
    with torch.no_grad():
        p = other(windows).logits[:, :-1].log_softmax(-1)
        other.lm_head.weight *= 2  # with this, the two directions of KL differ
        other.model.layers[1].mlp.down_proj.weight *= 0.8
        q = other(windows).logits[:, :-1].log_softmax(-1)
    other.save_pretrained(changed := shutil.copytree(model, tmp_path / "changed"))
    against = f"--against=--model {model} --dtype float32"
    result = whimbrel("perplexity", changed, path, "--context=64", "--dtype=float32", against)
    figures = dict(line.split(": ") for line in result.stdout.splitlines())
    exact, same = (p.exp() * (p - q)).sum(-1).mean(), p.argmax(-1) == q.argmax(-1)
    assert 0.9 * exact < float(figures["KL divergence"]) <= exact
    assert float(figures["top-1 agreement"]) == pytest.approx(same.numpy().mean(), abs=1e-4)
    assert list(figures)[-1] == "perplexity"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("generate ./nowhere Hi", "nowhere"),
        ("generate {model} Hi --temperature=-1", "temperature"),
        ("generate {model} Hello --max-model-len=2", "limit of 2"),
        ("generate {model} Hi --chat-template=absent.jinja", "absent.jinja"),
        ("perplexity {model} {model}/config.json", "fewer than one window"),
        ("perplexity ./nowhere {model}/config.json --against=--tp=0", "tp must be"),
        ("bench", "MODEL"),
        ("bench --url=localhost", "http://"),
    ],
)
def test_a_mistake_gives_one_line(model, words, cause):
    result = whimbrel(*words.format(model=model).split())
    assert (result.returncode, result.stdout) == (1, "") and "Traceback" not in result.stderr
    assert re.fullmatch(f"error: .*{cause}.*", result.stderr.splitlines()[-1])


def test_a_request_may_use_any_served_name(model):
    with serving(model, "--served-model-name", "first", "second") as server:
        assert [each.id for each in server.openai.models.list()] == ["first", "second"]
        assert server.openai.models.retrieve("second").id == "second"
        reply = server.openai.completions.create(model="second", prompt="Hi", max_tokens=1)
        assert reply.model == "first"
        assert server.call("/v1/completions", {"model": "third", "prompt": "Hi"}).status == 404


def test_info():
    lines = whimbrel("info", check=True).stdout.splitlines()
    rows = dict(map(str.strip, line.split(":", 1)) for line in lines)
    assert int(rows["threads"]) >= 1 and "portable" in rows["instruction set"]
    assert rows["torch"].startswith(torch.__version__.partition("+")[0])


def test_bench_times_a_model_beside_the_limits(model):
    figures = json.loads(whimbrel("bench", model, "--json", check=True).stdout)
    assert [figure["work"].split()[0] for figure in figures] == ["prefill", "decode,", "decode,"]
    assert all(figure["tokens_per_second"] > 0 and figure["limit"] > 0 for figure in figures)


def test_bench_loads_a_server(model):
    with serving(model, "--api-key=sesame") as server:
        load = ["bench", "--url", f"{server.url}/v1", "--concurrency=3", "--max-tokens=200"]
        report = json.loads(whimbrel(*load, "--api-key=sesame", "--json", check=True).stdout)
        assert report["output_tokens"] == server.metric("generation_tokens_total") == 12 * 200
        assert report["prompt_tokens"] == server.metric("prompt_tokens_total")
        for spread in (report["time_to_first_token_ms"], report["gap_between_tokens_ms"]):
            assert 0 <= spread["median"] <= spread["p99"] <= spread["worst"]
        assert "gap between tokens" in whimbrel(*load, "--api-key=sesame").stdout
        assert "401" in whimbrel(*load).stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot reach" in whimbrel("bench", "--url", url).stderr
