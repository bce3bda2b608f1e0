"""What must hold alike on completions, chat, Responses and Messages."""

import json
from contextlib import closing

import pytest

from tests.support import toy
from tests.support.serving import serving, until
from whimbrel import LLM, SamplingParams


class Completions:
    path, limit = "/v1/completions", "max_tokens"

    def prompt(self, text):
        return {"prompt": text}

    def text(self, reply):
        return reply["choices"][0]["text"]

    def cached_tokens(self, reply):
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def ask(self, server, text, max_tokens=8, **fields):
        return server.post(self.path, **self.prompt(text), **{self.limit: max_tokens}, **fields)

    def offline(self, llm, text, params):
        """The same request through the Python interface."""
        given = self.prompt(text).get("prompt") or [{"role": "user", "content": text}]
        return "".join(llm.stream(given, params))


class Chat(Completions):
    path = "/v1/chat/completions"

    def prompt(self, text):
        return {"messages": [{"role": "user", "content": text}]}

    def text(self, reply):
        return reply["choices"][0]["message"]["content"]


class Responses(Completions):
    path, limit = "/v1/responses", "max_output_tokens"

    def prompt(self, text):
        return {"input": text}

    def text(self, reply):
        return reply["output"][0]["content"][0]["text"]

    def cached_tokens(self, reply):
        return reply["usage"]["input_tokens_details"]["cached_tokens"]


class Messages(Chat):
    path = "/v1/messages"

    def text(self, reply):
        return reply["content"][0]["text"]

    def cached_tokens(self, reply):
        return reply["usage"]["cache_read_input_tokens"]


APIS = [Completions(), Chat(), Responses(), Messages()]


@pytest.fixture(params=APIS, ids=lambda api: api.path)
def api(request):
    return request.param


@pytest.fixture(scope="module")
def llm(babbler_folder):
    with LLM(babbler_folder, threads=1) as llm:
        yield llm


@pytest.mark.parametrize(
    "setting",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 1.5},
        {"repetition_penalty": 1.5},
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"seed": 7 + 2**32},
        {"seed": 7 + 2**63},
    ],
    ids=str,
)
def test_a_sampling_setting_reaches_the_sampler(babbler, llm, api, setting):
    plain = {"max_tokens": 60, "seed": 7, "ignore_eos": True}
    text = api.text(api.ask(babbler, "Go", **plain | setting))
    assert text == api.offline(llm, "Go", SamplingParams(**plain | setting))
    assert text != api.offline(llm, "Go", SamplingParams(**plain))


def test_only_requests_with_the_same_cache_salt_share_pages(babbler, api):
    prompt = f"{api.path} keeps a secret. " * 4

    def hits(**salt):
        return api.cached_tokens(api.ask(babbler, prompt, **salt)) > 0

    salts = [{"cache_salt": "mine"}, {"cache_salt": "yours"}, {}]
    assert [hits(**salt) for salt in salts] == [False] * 3
    assert [hits(**salt) for salt in salts] == [True] * 3


def test_a_plain_prompt_gets_a_bos_unless_add_special_tokens_is_false(babbler):
    def prompt_tokens(**fields):
        return Completions().ask(babbler, "Go", **fields)["usage"]["prompt_tokens"]

    assert (prompt_tokens(), prompt_tokens(add_special_tokens=False)) == (3, 2)


class TestDoSampleFalse:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        folder = toy.babbler(tmp_path_factory.mktemp("greedy"))
        settings = {"do_sample": False, "temperature": 1.5}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        with serving(folder, "--threads=1") as server:
            yield server

    def test_it_is_greedy_unless_a_temperature_is_given(self, server, api):
        def text(**fields):
            return api.text(api.ask(server, "Go", 16, seed=0, ignore_eos=True, **fields))

        assert text() == text(temperature=0) != text(temperature=1.5)


@pytest.mark.parametrize(
    ("api", "field"),
    [(Completions(), "stop"), (Chat(), "stop"), (Messages(), "stop_sequences")],
    ids=["completions", "chat", "messages"],
)
def test_a_stop_string_ends_the_work_as_well_as_the_reply(actor, api, field):
    reply = api.ask(actor, "@loop", 100_000, temperature=0, **{field: ["on and"]})
    assert api.text(reply).strip() == "and"
    actor.wait_until_idle()


def test_an_abandoned_stream_leaves_the_engine(actor, api):
    actor.wait_until_idle()
    before, longest = actor.metric("generation_tokens_total"), 100_000
    body = api.prompt("@loop") | {api.limit: longest, "temperature": 0, "stream": True}

    with closing(actor.send(api.path, body)) as connection, connection.getresponse() as reply:
        assert any(b" and on" in line for line in reply)
        until(lambda: actor.metric("requests_running") and actor.metric("kv_pages_in_use"))

    actor.wait_until_idle()
    assert actor.metric("generation_tokens_total") - before < longest
