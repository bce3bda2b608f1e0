"""Resuming a batch's output, with no model: each good line's reply is made up."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.server.batch import Origin, Output, read_lines
from whimbrel.server.errors import ApiError

ORIGIN = Origin("model", "flags")
A, B = ({"custom_id": id, "url": "/v1/completions", "body": {"prompt": id, "n": 1}} for id in "ab")
BAD = B | {"body": {"prompt": "bad"}}


def lines_of(*requests):
    texts = (it if isinstance(it, str) else json.dumps(it) for it in requests)
    return read_lines("\n".join(texts), Path("in"), "m")


def run(path, *requests, origin=ORIGIN):
    """Resume the output at `path`, and return the numbers of the lines that were answered."""
    with closing(Output(path, origin)) as output:
        missing = output.resume(lines_of(*requests))
        output.repair()
        for line in missing:
            output.write(
                line, line.problem or (ApiError(400, "no") if "bad" in line.text else b"{}")
            )
        output.check_undisturbed()
    return [line.number for line in missing]


def rows_in(path):
    rows = map(json.loads, path.read_text("utf-8-sig").splitlines())
    return [(row["custom_id"], bool(row["error"])) for row in rows]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


def test_order_and_spacing_are_no_change(path):
    run(path, A, B)
    respelled = B | {"method": "POST", "body": dict(reversed(B["body"].items()))}
    assert run(path, json.dumps(respelled, separators=(" ,", " :")), "", A) == []


@pytest.mark.parametrize(
    ("requests", "origin", "text"),
    [
        ([A, B | {"body": {"prompt": "c"}}], ORIGIN, "'b' in line 2 .* has changed"),
        ([A, B | {"url": "/v1/responses"}], ORIGIN, "'b' in line 2 .* has changed"),
        ([A], ORIGIN, "'b' in line 2 .* has no request"),
        ([A, B], Origin("other", "flags"), "another model"),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(path, requests, origin, text):
    run(path, A, B, "{bad")
    path.write_bytes(before := path.read_bytes() + b'{"id":"batch_req_torn')
    with pytest.raises(SettingsError, match=text):
        run(path, *requests, origin=origin)
    assert path.read_bytes() == before


def test_rows_of_a_later_version_are_refused(path):
    run(path, A)
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(SettingsError, match="newer Whimbrel"):
        run(path, A)


@pytest.mark.parametrize("bad", [BAD, "{not JSON", A], ids=["body", "syntax", "repeated id"])
def test_a_corrected_line_replaces_its_error_row(path, bad):
    path.symlink_to(real := path.with_name("real"))
    run(path, A, bad, "[]")
    real.chmod(0o600)
    assert run(path, A, bad, "[]") == []
    assert run(path, A, B, "[]") == [2]
    assert rows_in(real) == [("a", False), (None, True), ("b", False)]
    assert real.stat().st_mode & 0o777 == 0o600
    assert sorted(path.parent.iterdir()) == [path, real]


def test_other_flags_try_only_the_errors_again(path):
    run(path, A, BAD)
    assert run(path, A, BAD, origin=Origin("model", "a longer context")) == [2]
    assert rows_in(path) == [("a", False), ("b", True)]


def test_a_line_that_the_engine_failed_is_tried_again(path):
    with closing(Output(path, ORIGIN)) as output:
        (line,) = output.resume(lines_of(A))
        output.write(line, ApiError(500, "the engine's step failed with MemoryError"))
    assert run(path, A) == [1]
    assert rows_in(path) == [("a", False)]


def test_another_template_may_cure_a_run_of_errors(path):
    run(path, BAD)
    assert run(path, BAD, origin=Origin("with --chat-template", "flags")) == [1]
    assert rows_in(path) == [("b", True)]


@pytest.mark.parametrize("ends", [("[", "]"), ("\ufeff[", "]"), ('{"requests": [', "]}")])
def test_one_json_value_is_refused_though_its_last_request_has_a_line(ends):
    with pytest.raises(SettingsError, match="needs one request on each line"):
        lines_of(ends[0], json.dumps(A) + ",", B, ends[1])


def test_the_lock_outlasts_a_rewrite(path):
    run(path, A, BAD)
    with closing(Output(path, ORIGIN)) as output:
        output.resume(lines_of(A, B))
        output.repair()
        with pytest.raises(SettingsError, match="another run"):
            Output(path, ORIGIN)


@pytest.mark.parametrize(
    "resave",
    [
        str.rstrip,
        lambda text: json.dumps(json.loads(text)),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    ],
    ids=["no last newline", "respaced", "Windows"],
)
def test_an_output_that_was_saved_again_keeps_its_rows_apart(path, resave):
    run(path, A)
    path.write_bytes(resave(path.read_text()).encode())
    assert run(path, A, B) == [2]
    assert rows_in(path) == [("a", False), ("b", False)]


@pytest.mark.parametrize("line_end", [b"\r", b""])
def test_rows_on_one_line_are_not_dropped_as_a_torn_row(path, line_end):
    run(path, A, B)
    path.write_bytes(saved := path.read_bytes().replace(b"\n", line_end))
    with pytest.raises(SettingsError, match=r"line 1 of .* is not a batch result"):
        run(path, A, B)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("name", ["special_tokens_map", "added_tokens", "quantize_config"])
def test_every_file_of_settings_is_part_of_the_model(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    before = open_checkpoint(str(tmp_path)).fingerprint()
    (tmp_path / f"{name}.json").write_text('{"bits": 4}')
    assert open_checkpoint(str(tmp_path)).fingerprint() != before


@pytest.mark.parametrize("in_place", [False, True])
def test_saving_over_a_running_output_ends_the_run(path, in_place):
    with closing(Output(path, ORIGIN)) as output:
        first, second = output.resume(lines_of(A, B))
        output.repair()
        output.write(first, b"{}")
        if in_place:
            path.write_bytes(b"")  # what the editor had read
        else:
            shutil.copy(path, path.with_name("saved")).replace(path)
        with pytest.raises(SettingsError, match="another program has changed"):
            output.write(second, b"{}")
    run(path, A, B)
    assert rows_in(path) == [("a", False), ("b", False)]


def test_cut_answers_are_counted_in_every_api(path):
    choices = {"choices": [{"finish_reason": it} for it in ("length", "stop", "length")]}
    bodies = choices, {"stop_reason": "max_tokens"}, {"status": "incomplete"}, {"status": "done"}
    with closing(Output(path, ORIGIN)) as output:
        lines = output.resume(lines_of(*(A | {"custom_id": id} for id in range(4))))
        for line, body in zip(lines, bodies, strict=True):
            output.write(line, json.dumps(body).encode())
    assert output.cut_answers == 4


def test_digests_stay_as_stored_outputs_have_them(tmp_path):
    """If this fails, outputs would stop resuming: keep the digests, or add a version."""
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}" + bytes(range(256)) * 999)
    origin = Origin.of(open_checkpoint(str(tmp_path)), EngineSettings(), "m", None)
    assert (lines_of(A)[0].digest, origin.model) == (
        "41e06851ac68e5e65e4ea57f",
        "3f30e40039070e168e7ecdc8",
    )
