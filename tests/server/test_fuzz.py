"""Random requests: from our own schema, and from good requests with one value changed."""

import copy
import json
import random
import subprocess
import sys

import pytest

from tests.support import toy
from tests.support.serving import serving

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "F.", "parameters": SCHEMA, "strict": False}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
TEXT = [{"type": "text", "text": "Hi"}]
CHAT = {
    "messages": [
        {"role": "developer", "content": "Hi"},
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": "Hi", "reasoning": "Hm", "tool_calls": [CALL, CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Hi"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"thinking": True},
    "continue_final_message": False,
}
GOOD = {
    "/tokenize": CHAT,
    "/v1/chat/completions": CHAT
    | {"tool_choice": {"type": "function", "function": {"name": "f"}}, "logit_bias": {"1": 1}},
    "/v1/completions": {
        "prompt": [[1, 2], [3]],
        "echo": True,
        "logprobs": 1,
        "stop": ["a"],
        "seed": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "content": [{"text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Hi"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": "required",
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "Hi", "images": []},
            {
                "role": "assistant",
                "thinking": "Hm",
                "tool_calls": [{"function": {"name": "f", "arguments": {"a": "b"}}}],
            },
            {"role": "tool", "tool_name": "f", "content": "Hi"},
        ],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "options": {"seed": 1, "top_k": 1, "stop": ["a"], "repeat_last_n": 0},
        "think": False,
        "keep_alive": "5m",
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "user", "content": TEXT},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "b"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}, *TEXT]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
    },
}
ODD = [None, True, 0, -1, 2**63, 0.5, "", "\0é🐦", [], [None], [[]], ["a"], [{}], {}, {"type": []}]


def places(value, path=()):
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in pairs:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


def changed(body, path, value):
    holder = body = json.loads(json.dumps(body))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = copy.deepcopy(value)
    return body


@pytest.mark.parametrize("path", GOOD)
def test_any_value_in_any_place(babbler, path):
    limit = {"/tokenize": {}, "/v1/responses": {"max_output_tokens": 12}}.get(
        path, {"max_tokens": 12}
    )
    if path == "/api/chat":  # whose limit is among the options that are changed
        limit = {"logit_bias": {"257": 100}}  # the end token
    assert babbler.call(path, GOOD[path] | limit).status == 200
    rng = random.Random(0)
    for place in places(GOOD[path]):
        for value in ODD:
            stream = {"stream": rng.random() < 0.5} if limit else {}
            reply = babbler.call(path, changed(GOOD[path], place, value) | limit | stream)
            assert reply.status in (200, 400), (place, value, reply.data)
            assert b"api_error" not in reply.data and b"server_error" not in reply.data, (
                place,
                value,
            )


@pytest.mark.slow
def test_schemathesis(tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance,unsupported_method"
    with serving(toy.babbler(tmp_path / "model", context=128), "--threads=1") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += [
            "--checks",
            checks,
            "--seed=0",
            "--max-examples=40",
            "--phases=coverage,fuzzing",
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert server.metric("generation_tokens_total") > 0
        assert "Traceback" not in server.log
