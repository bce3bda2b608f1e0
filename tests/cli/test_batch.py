"""`whimbrel batch`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from tokenizers import Tokenizer

from tests.support import toy
from tests.support.serving import COMMAND, children, is_alive, until, whimbrel

EXAMPLE = Path(__file__).parents[2] / "examples" / "requests.jsonl"
FIRST_RELEASE = Path(__file__).with_name("batch_577b81b")  # an input, and what that release wrote


def request(id, url="/v1/completions", **fields):
    body = {"prompt": f"Line {id}", "max_tokens": 4, "seed": 0, "ignore_eos": True} | fields
    return json.dumps({"custom_id": str(id), "method": "POST", "url": url, "body": body})


def run(model, source, output, *flags):
    result = whimbrel("batch", model, "-i", source, "-o", output, *flags)
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, output.read_bytes().splitlines()))


def answers(rows):
    return sorted((row["custom_id"], str(row["response"]["body"]["choices"])) for row in rows)


def test_the_example_however_it_is_saved(model, tmp_path):
    rows = run(model, EXAMPLE, tmp_path / "plain")
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows}
    assert Completion.model_validate(bodies["café"]).usage.completion_tokens == 8
    assert ChatCompletion(**bodies["yes-or-no"]).choices[0].message.content in ("Yes", "No")
    spaced = "\n" + EXAMPLE.read_text("utf-8").replace("\n", "\n \n").strip()
    for encoding in ("utf-8-sig", "utf-16"):
        (source := tmp_path / "saved").write_text(spaced, encoding, newline="\r\n")
        assert answers(run(model, source, tmp_path / encoding)) == answers(rows)


def test_a_bad_line_gets_an_error_row_once(model, tmp_path):
    lines = [
        (request("first"), None),
        ("{not JSON", "not valid JSON"),
        ('{"custom_id": "caf\xe9"}', "UTF-8"),
        ("[]", "custom_id"),
        (request("first"), "used before"),
        (request("route", url="/v1/moderations"), "url must be"),
        (request("field", temperature=-1), "temperature"),
        (request("long", max_tokens=9999), "context limit"),
        (request("grammar", guided_regex="("), "guided_regex"),
        (request("stream", stream=True), "stream"),
        (request("deep", metadata=json.loads("[" * 63 + "]" * 63)), None),
        (request("too deep", metadata=json.loads("[" * 64 + "]" * 64)), "64 levels"),
        (request("too large", user="x" * 2**25), "32 MiB"),
        (request("last"), None),
    ]
    (source := tmp_path / "in").write_text("\n".join(line for line, _ in lines), "latin-1")
    rows = run(model, source, tmp_path / "out")
    assert len(rows) == len(lines)
    assert {row["custom_id"] for row in rows if not row["error"]} == {"first", "deep", "last"}
    errors = dict(row["error"]["message"].split(":", 1) for row in rows if row["error"])
    for number, (_, cause) in enumerate(lines, 1):
        assert cause is None or cause in errors[f"line {number}"]
    assert run(model, source, tmp_path / "out") == rows


def test_a_killed_run_resumes(model, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(request(id, max_tokens=100) for id in range(120)))
    command = [*COMMAND, "batch", model, "-i", source, "-o", output, "--max-num-seqs=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 3)
        (engine,) = children(process.pid)
        process.kill()
    until(lambda: not is_alive(engine))
    *kept, last = output.read_bytes().splitlines(keepends=True)
    assert len(kept) < 119
    output.write_bytes(b"".join(kept) + last[:40])  # as if the kill came within a write

    rows = run(model, source, output)
    assert output.read_bytes().startswith(b"".join(kept))
    assert answers(rows) == answers(run(model, source, tmp_path / "at once"))
    assert len(rows) == 120


@pytest.mark.parametrize("name", ["in", "notes"])
def test_another_file_is_never_overwritten(model, tmp_path, name):
    (tmp_path / "in").write_text(request(1))
    (tmp_path / "notes").write_text("Dear diary")
    before = (tmp_path / name).read_bytes()
    assert whimbrel("batch", model, "-i", tmp_path / "in", "-o", tmp_path / name).returncode == 1
    assert (tmp_path / name).read_bytes() == before


def test_an_output_of_the_first_release_resumes(model, tmp_path):
    source, output = tmp_path / "in", Path(shutil.copy(FIRST_RELEASE / "out.jsonl", tmp_path))
    source.write_text((FIRST_RELEASE / "in.jsonl").read_text() + request("new"))
    kept = [row for row in output.read_bytes().splitlines(True) if b'"named"' not in row]
    result = whimbrel("batch", model, "-i", source, "-o", output, "--served-model-name=gpt-4o-mini")
    assert result.returncode == 0, result.stderr
    rows = output.read_bytes().splitlines(True)
    assert rows[:5] == kept
    added = {row["custom_id"]: row["error"] for row in map(json.loads, rows[5:])}
    assert added == {"named": None, "new": None}
    assert "the first error is for line 2: the request is not valid JSON" in result.stderr
    assert "4 answers were cut short" in result.stderr


def test_rows_are_tied_to_the_weights_and_not_to_their_place(model, tmp_path):
    (source := tmp_path / "in").write_text(request(1))
    rows = run(model, source, output := tmp_path / "out")
    moved = shutil.copytree(model, tmp_path / "moved")
    assert run(moved, source, output) == rows
    before = output.read_bytes()
    for other in [moved, "--quantization=int8"], [toy.babbler(tmp_path / "other", layers=1)]:
        result = whimbrel("batch", *other, "-i", source, "-o", output)
        assert result.returncode == 1 and "answered by another model" in result.stderr
    assert output.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        (request(1, model="gpt-4o-mini"), "--served-model-name 'gpt-4o-mini'"),
        (json.dumps([json.loads(request(1))], indent=2), "is a JSON array"),
        ("\n", "has no requests"),
    ],
)
def test_a_useless_file_is_refused_before_the_model_is_opened(tmp_path, text, cure):
    (tmp_path / "in").write_text(text)
    result = whimbrel("batch", "./no-model", "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert result.returncode == 1 and cure in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_run_of_nothing_but_errors_fails(model, tmp_path):
    (tmp_path / "in").write_text(request(1, temperature=-1))
    result = whimbrel("batch", model, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert result.returncode == 1 and "line 1: temperature" in result.stderr


def test_strict_tools_and_forbidden_tokens_hold_on_two_ranks(tmp_path):
    opening = '{"name": "f", "arguments": {"x": '
    scripts = [["@", "<tool_call>", opening, "7", "}}", "</tool_call>"], ["#", "Sunny", " today."]]
    template = toy.TEMPLATE + "{{ messages[-1].content }}"
    model = toy.actor(tmp_path / "model", scripts, special=["<tool_call>"], template=template)
    today = Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id(" today.")
    rules = {"do_sample": False, "suppress_tokens": [today], "begin_suppress_tokens": [257]}
    (model / "generation_config.json").write_text(json.dumps(rules))
    schema = {"properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
    function = {"name": "f", "strict": True, "parameters": schema}
    chat = {
        "messages": [{"role": "user", "content": "@"}],
        "tools": [{"type": "function", "function": function}],
        "max_tokens": 40,
    }
    lines = [
        json.dumps({"custom_id": "call", "url": "/v1/chat/completions", "body": chat}),
        request("words", prompt="#", ignore_eos=False),
        request("start", prompt="?", max_tokens=1, ignore_eos=False),
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    rows = run(model, tmp_path / "in", tmp_path / "out", "--tp=2", "--threads=1")
    choices = {row["custom_id"]: row["response"]["body"]["choices"][0] for row in rows}
    assert choices["call"]["message"]["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'
    assert (choices["words"]["text"], choices["start"]["finish_reason"]) == ("Sunny", "length")
