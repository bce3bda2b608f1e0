"""The request fields and routes that vLLM adds to OpenAI's."""

import json
from importlib.metadata import version

import pytest

from tests.support import toy
from whimbrel import LLM
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.results import collect

HELLO = [{"role": "user", "content": "Hello"}]
A, B, C, BOS, EOS = map(toy.byte_tokenizer().token_to_id, ["a", "b", "c", toy.BOS, toy.EOS])


def complete(server, **fields):
    body = {"prompt": "Hello", "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    return server.post("/v1/completions", **body | fields)["choices"][0]


def chat(server, **fields):
    return server.post(
        "/v1/chat/completions", messages=HELLO, temperature=0, max_tokens=4, **fields
    )


def streamed(server, **fields):
    body = {"prompt": "Hello", "temperature": 0, "max_tokens": 6, "stream": True} | fields
    lines = server.call("/v1/completions", body).data.splitlines()
    chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def test_fields_at_their_defaults_change_nothing(babbler):
    defaults = {
        **dict.fromkeys(["min_tokens", "priority", "top_k"], 0),
        **dict.fromkeys(["bad_words", "stop", "stop_token_ids"], ()),
        **dict.fromkeys(["add_special_tokens", "echo", "use_beam_search"], False),
        **dict.fromkeys(["return_tokens_as_token_ids", "include_stop_str_in_output"], False),
        **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], True),
        "include_reasoning": True,
        "length_penalty": 1.0,
        "allowed_token_ids": None,
    }
    assert chat(babbler, **defaults)["choices"] == chat(babbler)["choices"]
    outputs = {"choice": ["ab"], "disable_any_whitespace": False, "structural_tag": None}
    assert complete(babbler, structured_outputs=outputs)["text"] == "ab"
    babbler.post("/v1/responses", input="a", max_output_tokens=1, stop=[], priority=0)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"logit_bias": {EOS: 100, A: 50}, "min_tokens": 3}, "aaa"),
        ({"logit_bias": {B: 100, A: 50}, "stop_token_ids": [B], "min_tokens": 2}, "aa"),
        ({"logit_bias": {A: 100}, "stop": "a", "min_tokens": 3}, "aaa"),
        ({"guided_choice": ["ab"], "min_tokens": 5}, "ab"),
        ({"logit_bias": {A: 100, B: 50}, "allowed_token_ids": [B, C]}, "bbbbbb"),
        ({"logit_bias": {A: 100, B: 50}, "bad_words": ["a"]}, "bbbbbb"),
        ({"logit_bias": {A: 100, B: 50}, "bad_words": ["aaa"], "prompt": "aa"}, "aabaab"),
        ({"logit_bias": {A: 100}, "bad_words": ["a"], "guided_choice": ["ab", "cb"]}, "cb"),
        ({"logit_bias": {BOS: 100}, "max_tokens": 2}, ""),
        ({"logit_bias": {BOS: 100}, "max_tokens": 2, "skip_special_tokens": False}, "<s><s>"),
        ({"logit_bias": {A: 100}, "stop": "aaa", "include_stop_str_in_output": True}, "aaa"),
        ({"logit_bias": {A: 100}, "stop_token_ids": [A], "include_stop_str_in_output": True}, "a"),
        ({"logit_bias": {EOS: 100}, "include_stop_str_in_output": True}, ""),
    ],
)
def test_fields_shape_the_answer(babbler, fields, text):
    assert complete(babbler, **fields)["text"] == text == streamed(babbler, **fields)


@pytest.mark.parametrize(
    ("fields", "at_fault"),
    [
        ({"min_tokens": 7, "max_tokens": 6}, "min_tokens"),
        ({"allowed_token_ids": [A], "guided_regex": "b"}, "allowed_token_ids"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"structured_outputs": {"disable_any_whitespace": True}}, "structured_outputs"),
        ({"suffix": "b"}, "suffix"),
        ({"bad_words": ["a" * 256] * 3, "n": 128}, "bad_words"),
    ],
)
def test_fields_that_cannot_be_honoured_are_named(babbler, fields, at_fault):
    reply = babbler.call("/v1/completions", {"prompt": "a"} | fields)
    assert (reply.status, json.loads(reply.data)["error"]["param"]) == (400, at_fault)


def test_truncation_keeps_the_end_of_the_prompt(babbler):
    cut = complete(babbler, prompt=[C] * 5000 + [A, B], truncate_prompt_tokens=2, echo=True)
    assert cut == complete(babbler, prompt=[A, B], echo=True)
    body = {"prompt": [C] * 5000, "max_tokens": 4090, "logit_bias": {EOS: 100}}
    reply = babbler.post("/v1/completions", **body, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 6
    reply = babbler.post(
        "/v1/messages",
        messages=HELLO,
        max_tokens=32000,
        truncate_prompt_tokens=-1,
        logit_bias={EOS: 100},
    )
    assert reply["usage"]["input_tokens"] > 1


def test_the_prompt_logprobs_of_a_chat_are_those_of_its_tokens(babbler):
    tokens = babbler.post("/tokenize", messages=HELLO)["tokens"]
    echoed = complete(
        babbler, prompt=tokens, echo=True, logprobs=0, prompt_logprobs=2, max_tokens=0
    )
    first, *rows = chat(babbler, prompt_logprobs=2)["prompt_logprobs"]
    assert [first, *rows] == echoed["prompt_logprobs"]
    own = [row[str(token)]["logprob"] for row, token in zip(rows, tokens[1:], strict=True)]
    assert [None, *own] == echoed["logprobs"]["token_logprobs"]
    assert all({1, 2} <= {entry["rank"] for entry in row.values()} for row in rows)
    assert {len(top) for top in echoed["logprobs"]["top_logprobs"][1:]} == {1}


def test_a_suffix_asks_for_the_gap(tmp_path):
    special = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    toy.actor(tmp_path, [["<|fim_middle|>", " + b", "<|fim_pad|>", "more"]], special=special)
    with LLM(tmp_path, threads=1) as llm:
        job = llm._frontend.prepare(
            Generation(prompts=["x = a"], suffix=";", sampling={"temperature": 0})
        )
        with llm._frontend.submit(job) as handle:
            handle.wait()
        (result,) = collect(llm._frontend.processor, job)
    assert result.prompt == "<|fim_prefix|>x = a<|fim_suffix|>;<|fim_middle|>"
    assert (result.outputs[0].text, result.outputs[0].stop_reason) == (" + b", None)


def test_a_reset_empties_the_prefix_cache(babbler):
    def cached(**fields):
        reply = babbler.post("/v1/completions", prompt=[A, B] * 40, max_tokens=1, **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    for _ in range(2):
        assert babbler.call("/reset_prefix_cache", method="POST").status == 200
        assert [cached(), cached(), cached(cache_salt="mine")] == [0, 64, 0]


def test_version_and_ping(babbler):
    assert json.loads(babbler.call("/version").data) == {"version": version("whimbrel")}
    assert [babbler.call("/ping", method=it).status for it in ("GET", "POST")] == [200, 200]


def test_the_fields_that_sglangs_router_adds(babbler):
    added = dict.fromkeys(["no_stop_trim", "return_hidden_states"], False)
    added |= dict.fromkeys(["separate_reasoning", "stream_reasoning"], True)
    assert chat(babbler, **added)["choices"] == chat(babbler)["choices"]
