"""A batch's input: one request on each line."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.server.api import ADAPTERS
from whimbrel.server.body import decode_json, split_object
from whimbrel.server.errors import ApiError
from whimbrel.text.chat import parse_json

REPEATED_ID = "custom_id was used before"


@dataclass(frozen=True)
class Line:
    """One line of the input, with what can be checked before the model loads."""

    number: int  # in the file, from 1
    text: str
    digest: str  # of what it asks, however that is spaced or encoded
    custom_id: str | None = None
    is_repeat: bool = False  # whether an earlier line has the same `custom_id`
    model: object = None  # that its body names
    problem: ApiError | None = None  # that shows without a model


def read_lines(text: str, path: Path, served_name: str, *other_names: str) -> list[Line]:
    """Parse every line that is not blank, keeping bad ones. A useless file is refused."""
    lines = list(_parse(text))
    usable = [line for line in lines if not line.problem]
    if not lines:
        raise SettingsError(f"{path} has no requests")
    # A line inside one JSON value may pass for a request, such as the last of an array.
    is_one_value = len(lines) > 1 and parse_json(text.lstrip("\ufeff")) is not None
    if is_one_value or not usable:
        raise SettingsError(_why_unusable(lines[0], path, is_one_value=is_one_value))
    if all(line.model and line.model not in (served_name, *other_names) for line in usable):
        named = f"{usable[0].model!r:.100}"
        raise SettingsError(
            f"every request in {path} names another model than {served_name!r}, such as {named}: "
            f'add --served-model-name {named}, or remove "model" from the requests'
        )
    return lines


def digest(*facts: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(facts), digest_size=12).hexdigest()


def _parse(text: str) -> Iterator[Line]:
    seen: set[str] = set()
    for number, raw in enumerate(text.split("\n"), 1):
        # Files that were joined have a byte-order mark at each seam.
        if not (raw := raw.lstrip("\ufeff").strip()):
            continue
        data = raw.encode(errors="surrogatepass")
        try:
            request = _decode(data)
        except RequestError as error:
            problem = ApiError(400, str(error).replace("the body", "the request"))
            yield Line(number, raw, digest(data), problem=problem)
            continue
        custom_id, body = str(request["custom_id"]), request.get("body")
        url, method = str(request.get("url")), request.get("method", "POST")
        is_repeat, model = custom_id in seen, None
        seen.add(custom_id)
        if isinstance(body, dict):
            # Deeper keys keep their order, which shapes prompts and schemas.
            model, body = body.get("model"), dict(sorted(body.items()))
        asked = digest(method, url, body, is_repeat)
        yield Line(number, raw, asked, custom_id, is_repeat, model, _check(method, url, is_repeat))


def _decode(data: bytes) -> dict[str, Any]:
    # Member by member, so that the limits apply to the body as they do over HTTP.
    request = {name: decode_json(value) for name, value in split_object(data).items()}
    if not isinstance(request.get("custom_id"), str | int):
        raise RequestError("a request must be a JSON object with a custom_id")
    return request


def _check(method: object, url: str, is_repeat: bool) -> ApiError | None:
    if is_repeat:
        return ApiError(400, REPEATED_ID)
    if url not in ADAPTERS or method != "POST":
        return ApiError(400, f"url must be one of {', '.join(ADAPTERS)}, with POST", "url")
    return None


def _why_unusable(first: Line, path: Path, *, is_one_value: bool) -> str:
    if first.text.startswith("["):
        return f"{path} is a JSON array, but needs one request on each line: jq -c '.[]' does that"
    if is_one_value or first.text == "{":
        return f"{path} is indented JSON, but needs one request on each line: jq -c . does that"
    return f"{path} has no usable request; line {first.number}: {first.problem}"
