"""A row of a batch's output: OpenAI's fields, and a stamp that says what the row answers."""

import secrets
from dataclasses import asdict, dataclass
from typing import Self

import msgspec

from whimbrel.checkpoint import Checkpoint, open_adapter
from whimbrel.core.settings import EngineSettings
from whimbrel.server.batch.lines import Line, digest
from whimbrel.server.errors import ApiError

VERSION = 1  # of the stamp, and of what its digests cover. The first release's rows have no stamp.
ROW_START = b'{"id":"batch_req_'


@dataclass(frozen=True)
class Origin:
    """Digests of a run's model and flags."""

    model: str  # the files, and the flags that make another model of them
    flags: str  # all flags, since another value may cure an error

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, settings: EngineSettings, name: str, template: str | None
    ) -> Self:
        paths = sorted(settings.adapter_paths.items())
        adapters = [(own, open_adapter(path, checkpoint.source).digest()) for own, path in paths]
        model = digest(checkpoint.fingerprint(), settings.quantization, template, *adapters)
        return cls(model, digest(asdict(settings), name))


class Stamp(msgspec.Struct, omit_defaults=True):
    """A row's `whimbrel` field: digests of its request and of its `Origin`."""

    version: int
    request: str = ""
    model: str = ""
    flags: str = ""  # only in error rows


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Body(msgspec.Struct):
    choices: list[_Choice] = []
    stop_reason: str | None = None  # of Messages
    status: str | None = None  # of Responses


class _Response(msgspec.Struct):
    body: _Body
    status_code: int = 200


class _Error(msgspec.Struct):
    code: str
    message: str


class Row(msgspec.Struct):
    """What resuming and the summary need to know of a row."""

    id: str
    custom_id: str | None
    response: _Response
    error: _Error | None
    stamp: Stamp | None = msgspec.field(default=None, name="whimbrel")

    @property
    def cut_answers(self) -> int:
        """The number of the row's answers that ran into their limit of tokens."""
        body = self.response.body
        is_cut = body.stop_reason == "max_tokens" or body.status == "incomplete"
        return is_cut + sum(choice.finish_reason == "length" for choice in body.choices)


def encode_row(line: Line, reply: bytes | ApiError, url: str, origin: Origin) -> bytes:
    key, stamp = secrets.token_hex(12), Stamp(VERSION, line.digest, origin.model)
    response, error = {"status_code": 200, "request_id": f"req_{key}", "body": None}, None
    if isinstance(reply, ApiError):
        body = reply.shaped_for(url)
        response |= {"status_code": reply.status, "body": body}
        error = _Error(reply.code or body["error"]["type"], f"line {line.number}: {reply.message}")
        stamp.flags = origin.flags
    else:
        response["body"] = msgspec.Raw(reply)
    row = {"id": f"batch_req_{key}", "custom_id": line.custom_id, "response": response}
    return msgspec.json.encode(row | {"error": error, "whimbrel": stamp}) + b"\n"
