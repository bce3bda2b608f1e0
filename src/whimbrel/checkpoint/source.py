"""What a model's name and the flags beside it say about where its files are."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.core.settings import EngineSettings

_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*).*", re.IGNORECASE)
_NAME = re.compile(r"(?![./~])([^/:]+(?:/[^/:]+)?)(?::([^/]+)|/(.+\.gguf))?", re.DOTALL)


@dataclass(frozen=True)
class Source:
    """The fields of `EngineSettings` that choose or change a model's files."""

    revision: str | None = None
    download_dir: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    hf_overrides: dict[str, Any] | None = None

    @classmethod
    def of(cls, settings: EngineSettings) -> Self:
        return cls(**{field.name: getattr(settings, field.name) for field in fields(cls)})

    def for_another(self, revision: str | None = None) -> "Source":
        """The source of a draft or a tokenizer, which shares only the model's cache."""
        return Source(revision, self.download_dir)


class HubName(NamedTuple):
    repository: str
    revision: str
    gguf: str | None  # a tag such as Q4_K_M, or the path of a file


def parse_name(model: str, source: Source) -> HubName:
    """Read `OWNER/NAME`, `OWNER/NAME:TAG`, `OWNER/NAME/FILE.gguf` or a huggingface.co address."""
    if address := _ADDRESS.fullmatch(model):
        model, revision = _name_at(address[1])
        if revision and source.revision not in (None, revision):
            raise SettingsError(
                f"revision is {source.revision!r}, but the address has {revision!r}"
            )
        source = replace(source, revision=revision or source.revision)
    name = _NAME.fullmatch(model)
    if name is None or name[1].endswith(".gguf"):
        raise CheckpointError(f"there is no file or folder {model!r}")
    return HubName(name[1], source.revision or "main", name[2] or name[3])


def _name_at(path: str) -> tuple[str, str | None]:
    """Return the model whose page, list of files or file is at `path`, and any revision."""
    match [unquote(part) for part in path.strip("/").split("/")]:
        case ["" | "datasets" | "spaces" | "collections" | "models" | "docs" | "papers", *_]:
            pass
        case [owner, name, "blob" | "resolve", revision, *file] if path.endswith(".gguf"):
            return "/".join([owner, name, *file]), revision
        case [owner, name, "tree" | "commit", revision] | [
            owner,
            name,
            "blob" | "resolve",
            revision,
            _,
        ]:
            return f"{owner}/{name}", revision
        case [owner, name]:
            return f"{owner}/{name}", None
    raise CheckpointError(f"huggingface.co/{path:.100} is not the address of a model")
