"""Decodes a request's JSON body, and checks it against a declared structure."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import msgspec

from whimbrel.core.errors import RequestError
from whimbrel.core.memory import MIB, reserve
from whimbrel.server.errors import ApiError
from whimbrel.server.limits import MAX_BODY_BYTES, MAX_BODY_VALUES, MAX_CONTAINERS, MAX_DEPTH
from whimbrel.text.chat import Json

_BOOKKEEPING = frozenset(
    {
        *("user", "metadata", "client_metadata", "store", "safety_identifier", "service_tier"),
        *("request_id", "prediction", "cache_control", "cache_prompt", "timings_per_token"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }
)
_PARSED_BYTE = 6  # bytes of memory: one emoji makes a whole string four times as large
_PARSED_VALUE = 64
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} levels deep"
_PLACE = re.compile(r"(.*) - at (?:`key` in )?`\$\.((\w+).*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


class Body(msgspec.Struct, kw_only=True):
    """The base of request bodies. It refuses an undeclared field that could change the answer."""

    # Fields of other servers that we lack, with the value at which they do nothing.
    neutral: ClassVar[Mapping[str, Any]] = {}

    model: str | None = None

    @classmethod
    def read(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise RequestError("the body must be a JSON object")
        fields: Json = {}
        for name, value in given.items():
            if value is None or (name in _BOOKKEEPING and name not in cls.__struct_fields__):
                continue
            if name in cls.__struct_fields__:
                fields[name] = value
            elif name not in cls.neutral:
                raise RequestError(f"the field {name!r:.60} is not supported", name[:60])
            elif value != cls.neutral[name]:
                allowed = msgspec.json.encode(cls.neutral[name]).decode()
                raise RequestError(f"{name} is not supported, except as {allowed}", name)
        try:
            return msgspec.convert(fields, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise _explain(str(error)) from None


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES // MIB} MiB")


def decode_json(data: bytes) -> Any:
    """Decode strict JSON within the size limits: no NaN, invalid UTF-8 or lone surrogates."""
    # Parsing holds the GIL, and millions of tiny values would stall every stream for seconds.
    if (values := sum(map(data.count, b",[{"))) > MAX_BODY_VALUES:
        raise RequestError(f"the body has more than {MAX_BODY_VALUES} commas and brackets")
    reserve(_PARSED_BYTE * len(data) + _PARSED_VALUE * values, "its parsed body")
    _check_shape(value := _decode(data, Any))
    return value


def split_object(data: bytes) -> dict[str, bytes]:
    """The members of a JSON object, still encoded. Any other JSON value has none."""
    raw = _decode(data, msgspec.Raw)
    members = _decode(data, dict[str, msgspec.Raw]) if memoryview(raw)[0] == ord("{") else {}
    return {name: bytes(value) for name, value in members.items()}


def _decode(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error!s:.200}") from None


def _check_shape(value: Any) -> None:
    level, count = [[value]], 0
    for _ in range(MAX_DEPTH + 1):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in children for child in group if type(child) in (dict, list)]
        if not level:
            return
        if (count := count + len(level)) > MAX_CONTAINERS:
            raise RequestError(f"the body has more than {MAX_CONTAINERS} objects and arrays")
    raise RequestError(_TOO_DEEP)


def _explain(complaint: str) -> RequestError:
    if place := _PLACE.fullmatch(complaint):
        return RequestError(f"{place[2]:.100}: {place[1]:.200}", place[3])
    if missing := _MISSING.fullmatch(complaint):
        return RequestError(f"{missing[1]} is required", missing[1])
    return RequestError(complaint[:300])
