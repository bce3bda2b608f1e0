"""Bad requests get a 4xx that names the cause, and the server goes on."""

import json
from contextlib import closing

import pytest

from whimbrel.server import limits

HELLO = [{"role": "user", "content": "Hello"}]
GOOD = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1]},
}
MALFORMED = {
    "empty": b"",
    "cut short": b'{"prompt": [',
    "not an object": b"[1]",
    "invalid UTF-8": b'{"prompt": "\xff\xfe"}',
    "lone surrogate": rb'{"prompt": "\ud800"}',
    "NaN": b'{"prompt": "a", "temperature": NaN}',
    "overflow": b'{"prompt": "a", "temperature": 1e999}',
    "long integer": b'{"prompt": "a", "seed": %b}' % (b"9" * 5000),
    "deep": b'{"user": %b}' % (b"[" * 100 + b"]" * 100),
    "very deep": b"[" * 10**5,
    "many objects": b'{"user": [%b0]}' % (b"{}," * limits.MAX_CONTAINERS),
    "many values": b'{"user": [%b0]}' % (b"0," * limits.MAX_BODY_VALUES),
}
NESTED = "(" * 20_000 + '"a"' + ")" * 20_000
CHAIN = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(5000)}
WRONG_FIELDS = [
    ("temperature", -0.5),
    ("temperature", "hot"),
    ("top_p", 2),
    ("top_k", 2**70),
    ("seed", 2**64),
    ("frequency_penalty", 9),
    ("n", 0),
    ("n", 10**9),
    ("n", True),
    ("max_tokens", -1),
    ("max_completion_tokens", 10**6),
    ("top_logprobs", 2),
    ("stop", [""]),
    ("stop", ["a"] * (limits.MAX_STOPS + 1)),
    ("stop", "a" * (limits.MAX_STOP_CHARACTERS + 1)),
    ("stop_token_ids", [999]),
    ("logit_bias", {"999": 1}),
    ("logit_bias", {"one": 1}),
    ("messages", []),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "parrot", "content": "Hi"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ("messages", [{"role": "assistant", "tool_calls": [5]}]),
    ("messages", [{"role": "user", "content": "word " * 10**6}]),
    ("messages", HELLO * (limits.MAX_MESSAGES + 1)),
    ("tools", [{"type": "function"}]),
    ("tool_choice", "required"),
    ("tool_choice", {"type": "function", "function": {"name": "absent"}}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "schema": {"enum": list(range(10**5))}}),
    ("guided_json", {"$defs": CHAIN, "$ref": "#/$defs/d0"}),
    ("guided_json", {"properties": dict.fromkeys(map(str, range(3000)), True)}),
    ("guided_regex", NESTED),
    ("guided_grammar", f"start: {NESTED}"),
    ("guided_grammar", f"root ::= {NESTED}"),
    ("chat_template_kwargs", {"messages": []}),
    ("min_tokens", -1),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [10**6]),
    ("bad_words", [""]),
    ("truncate_prompt_tokens", 0),
    ("suffix", "x"),
    ("best_of", 2),
    ("never_heard_of_it", 1),
]


def refusal(server, path, body, status=400, **options):
    reply = server.call(path, body, **options)
    said = json.loads(reply.data)
    assert reply.status == status, said
    assert said["error"]["type"] and len(said["error"]["message"]) < 500
    assert ("type" in said) == path.startswith("/v1/messages")
    assert server.call("/health").status == 200
    return said["error"]


@pytest.mark.parametrize("kind", MALFORMED)
def test_malformed_bodies(babbler, kind):
    for path in GOOD:
        assert refusal(babbler, path, MALFORMED[kind])["message"].startswith("the body")


@pytest.mark.parametrize(("field", "value"), WRONG_FIELDS, ids=lambda it: f"{it!s:.24}")
def test_a_wrong_field_is_named(babbler, field, value):
    path = "/v1/chat/completions"
    assert refusal(babbler, path, GOOD[path] | {field: value})["param"] == field


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": [1, 999]},
        {"prompt": [-1]},
        {"prompt": [1, "mixed"]},
        {"prompt": ["a"] * 17, "n": 128},
        {"stop_token_ids": [1] * 1000, "n": 128},
    ],
    ids=lambda it: f"{it!s:.24}",
)
def test_wrong_prompts_and_sizes(babbler, fields):
    path = "/v1/completions"
    assert refusal(babbler, path, GOOD[path] | fields)["param"] == next(iter(fields))


def schema_of(characters):
    return {"title": "x" * (characters - len('{"title":""}'))}


def in_namespace(count, name="n"):
    tools = [{"type": "function", "name": f"f{index}"} for index in range(count)]
    return {"tools": [{"type": "namespace", "name": name, "tools": tools}]}


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


TOKENS = limits.MAX_TOKENIZED
BOUNDS = {
    "prompts": ("/v1/completions", limits.MAX_PROMPTS, lambda k: {"prompt": ["a"] * k}),
    "choices": ("/v1/completions", 256, lambda k: {"prompt": ["a"] * k, "n": 8}),
    "schema": ("/v1/completions", 2**18, lambda k: {"guided_json": schema_of(k)}),
    "schema text": ("/v1/completions", 2**18, lambda k: {"guided_json": "{}".ljust(k)}),
    "tokenize": ("/tokenize", TOKENS, lambda k: {"prompt": "a" * k, "add_special_tokens": False}),
    "detokenize": ("/detokenize", TOKENS, lambda k: {"tokens": [1] * k}),
    # The template adds 18 tokens.
    "count": ("/v1/messages/count_tokens", TOKENS - 18, lambda k: saying("a" * k)),
    "namespace": ("/v1/responses", limits.MAX_TOOLS, in_namespace),
    "namespace name": ("/v1/responses", 256, lambda k: in_namespace(1, "n" * k)),
    "token": ("/v1/messages", 256, lambda k: {"chat_template_kwargs": {"eos_token": "x" * k}}),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_a_limit_admits_its_number_and_no_more(babbler, name):
    path, number, fields = BOUNDS[name]
    cut = {"truncate_prompt_tokens": 9} if name == "namespace" else {}
    assert babbler.call(path, GOOD[path] | fields(number) | cut).status == 200
    assert refusal(babbler, path, GOOD[path] | fields(number + 1) | cut)["message"]


def test_a_stored_conversation_has_the_limits_of_a_body(babbler):
    skipped = {"type": "reasoning"}
    first = babbler.post("/v1/responses", input=[skipped] * 9000 + HELLO, max_output_tokens=1)
    body = GOOD["/v1/responses"] | {"previous_response_id": first["id"]}
    assert babbler.call("/v1/responses", body | {"input": [skipped] * 997 + HELLO}).status == 200
    said = refusal(babbler, "/v1/responses", body | {"input": [skipped] * 998 + HELLO})
    assert "10000 items" in said["message"]


def test_an_oversized_body(babbler):
    megabytes = [b" " * 2**20] * 33
    assert "32 MiB" in refusal(babbler, "/v1/completions", b"".join(megabytes), 413)["message"]
    assert "32 MiB" in refusal(babbler, "/v1/messages", iter(megabytes), 413)["message"]


def test_a_body_that_never_ends_holds_nobody_up(babbler):
    with closing(babbler.send("/v1/completions", b"{", {"content-length": "99"})):
        assert babbler.post("/v1/completions", **GOOD["/v1/completions"])["choices"]


def test_unknown_routes_methods_and_models(babbler):
    assert "/v1/nothing" in refusal(babbler, "/v1/nothing", {}, 404)["message"]
    assert "GET" in refusal(babbler, "/v1/completions", None, 405)["message"]
    for path, body in GOOD.items():
        assert "'other'" in refusal(babbler, path, body | {"model": "other"}, 404)["message"]


def test_nulls_and_bookkeeping_are_harmless(babbler):
    more = {"user": "me", "metadata": {"a": "b"}, "store": False, "top_p": None, "model": None}
    for path, body in GOOD.items():
        assert babbler.call(path, body | more).status == 200


def test_a_line_break_in_a_field_cannot_forge_a_log_line(babbler):
    refusal(babbler, "/v1/completions", {"prompt": "a", "x\nforged": 1})
    assert "forged" in babbler.log and "\nforged" not in babbler.log
