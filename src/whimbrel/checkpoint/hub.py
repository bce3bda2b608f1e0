"""Resolves a model's name to a local path, downloading missing files from the hub."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.tensor_files import INDEX, PICKLED, SINGLE, indexed_files
from whimbrel.checkpoint.tiktoken_file import TIKTOKEN_FILE
from whimbrel.core.errors import CheckpointError

# Data only: code in a repository is never fetched, let alone run.
_TEMPLATES = "additional_chat_templates/*.jinja"
_FETCHED = ("*.json", "*.jinja", "LICENSE*", TIKTOKEN_FILE, _TEMPLATES)
# Of those, the ones that we read. A cached copy that lacks one of them is not complete.
_CONFIG_FILES = ("config.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json")
_MODEL_FILES = (
    *_CONFIG_FILES,
    "generation_config.json",
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", _TEMPLATES, TIKTOKEN_FILE),
)
# Nearly every model has these, so with no list of its files they are assumed to exist.
_USUAL_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
_TIMEOUT_SECONDS = 10
_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*).*", re.IGNORECASE)


def locate(
    model: str,
    *,
    weights: bool = True,
    check: Callable[[Path], object] | None = None,
    is_draft: bool = False,
    config_only: bool = False,
) -> Path:
    """Return a local path unchanged, or the folder of a hub model's snapshot.

    A hub model is given by its name or its address. A cached copy that is known to be complete
    needs no network.

    `check` may refuse a download by its settings, before the weights are fetched. A draft needs no
    tokenizer, and may have its weights in PyTorch's format. With `config_only`, the folder may hold
    nothing but config.json and the quantisation settings.
    """
    try:
        if model and (path := Path(model).expanduser()).exists():
            if path.is_dir():
                next(path.iterdir(), None)  # fails if it may not be read
            return path
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise CheckpointError(f"cannot open the model {model!r:.80}: {reason}") from error
    if address := _ADDRESS.fullmatch(model):
        model = _name_at(address[1])
    is_path = model.startswith((".", "/", "~")) or model.count("/") > 1 or model.endswith(".gguf")
    if is_path or not model:
        raise CheckpointError(f"there is no file or folder {model!r}")
    return _Repository(model, weights and not config_only, is_draft, config_only).snapshot(check)


def _name_at(path: str) -> str:
    """Return the model whose page, list of files or file is at `path` on huggingface.co."""
    match path.strip("/").split("/"):
        case ["" | "datasets" | "spaces" | "collections" | "models" | "docs" | "papers", *_]:
            pass
        case [*_, file] if file.endswith(".gguf"):
            raise CheckpointError(f"download {file} from huggingface.co, and give its path")
        case [_, _, "tree" | "blob" | "resolve" | "commit", revision, *_] if revision != "main":
            raise CheckpointError(f"only a model's main branch can be named, not {revision!r}")
        case [owner, name, "tree", _] | [owner, name, "blob" | "resolve", _, _] | [owner, name]:
            return f"{owner}/{name}"
    raise CheckpointError(f"huggingface.co/{path:.100} is not the address of a model")


class _Repository:
    """A model on the hub, and its copy in the cache, which other programs may have part-filled."""

    def __init__(self, name: str, weights: bool, is_draft: bool, config_only: bool) -> None:
        from huggingface_hub import constants

        self._name, self._needs_weights, self._is_draft = name, weights, is_draft
        self._config_only = config_only
        cache = Path(constants.HF_HUB_CACHE).expanduser()
        self._root = cache / f"models--{name.replace('/', '--')}"

    def snapshot(self, check: Callable[[Path], object] | None) -> Path:
        """Return a complete snapshot, from the cache if it has one or the download fails."""
        cached = self._cached_snapshot()
        listing = self._cached_listing(cached) if cached else None
        if cached and listing and not self._missing(cached, listing):
            return cached
        try:
            commit, current = self._ask()
            if cached and cached.name == commit:
                listing = current
            return self._download(commit, current, check)
        except CheckpointError as error:  # no network, no token, or a read-only cache
            if cached is None:
                raise
            if missing := self._missing(cached, listing or self._assumed_listing(cached)):
                raise CheckpointError(f"{error}; its cached copy lacks {missing[0]}") from error
            return cached

    def _cached_snapshot(self) -> Path | None:
        with suppress(OSError, ValueError):
            folder = self._root / "snapshots" / (self._root / "refs/main").read_text()
            return folder if (folder / "config.json").exists() else None
        return None

    def _cached_listing(self, snapshot: Path) -> list[str] | None:
        """Read the file list that `snapshot_download` caches. The hub's reader imports slowly."""
        with suppress(CheckpointError):
            match read_json(self._root / "trees" / f"{snapshot.name}.json"):
                case {"format_version": 1, "files": dict(files)}:
                    return list(files)
        return None

    def _assumed_listing(self, snapshot: Path) -> list[str]:
        """Infer the file list of a copy that has none cached, such as one from transformers."""
        absent = self._root / ".no_exist" / snapshot.name
        names = [name for name in _USUAL_FILES if not (absent / name).exists()]
        if (snapshot / TIKTOKEN_FILE).exists():  # which stands in for tokenizer.json
            names = [name for name in names if name != "tokenizer.json"]
        names += [path.name for path in snapshot.iterdir()]
        return [*names, INDEX] if any(snapshot.glob("model-*-of-*.safetensors")) else names

    def _missing(self, snapshot: Path, listing: Collection[str]) -> list[str]:
        is_bare = self._is_draft or self._config_only
        needed = _matching(listing, _CONFIG_FILES if is_bare else _MODEL_FILES)
        if self._needs_weights:
            needed += self._weights(snapshot, listing) or [SINGLE]
        return [name for name in needed if not (snapshot / name).exists()]

    def _weights(self, snapshot: Path, listing: Collection[str]) -> list[str]:
        """Return the weight files that `shard_paths` will choose, and no other copies."""
        if SINGLE in listing:
            return [SINGLE]
        if INDEX in listing:
            return indexed_files(snapshot / INDEX) if (snapshot / INDEX).exists() else [INDEX]
        shards = _matching(listing, ["*.safetensors"])
        shards = [name for name in shards if not name.startswith("consolidated")]
        return shards or _matching(listing, [PICKLED] if self._is_draft else [])

    def _ask(self) -> tuple[str, list[str]]:
        """Ask the hub for the newest commit and its files. `model_info` would not retry a 429."""
        from huggingface_hub import constants
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_backoff,
            validate_repo_id,
        )

        with self._explaining():
            validate_repo_id(self._name)
            reply = http_backoff(
                "GET",
                f"{constants.ENDPOINT}/api/models/{self._name}",
                headers=build_hf_headers(),
                timeout=_TIMEOUT_SECONDS,
                retry_on_status_codes=429,
                retry_on_exceptions=(),  # with no network, a cached copy should start at once
            )
            hf_raise_for_status(reply)
            facts = reply.json()
            return facts["sha"], [file["rfilename"] for file in facts["siblings"]]

    def _download(
        self, commit: str, listing: list[str], check: Callable[[Path], object] | None
    ) -> Path:
        self._require("config.json" in listing, "config.json")
        if self._config_only:
            return self._fetch(commit, _matching(listing, _CONFIG_FILES))
        folder = self._fetch(commit, _matching(listing, _FETCHED))
        if check:
            check(folder)
        if self._needs_weights:
            names = self._weights(folder, listing)
            self._require(bool(names), "*.safetensors")
            self._fetch(commit, names)
        # A download by commit leaves the branch alone. It moves last, to a copy that is whole.
        with suppress(OSError):  # the cache may be read-only
            (self._root / "refs").mkdir(exist_ok=True)
            (staged := self._root / f"main.{os.getpid()}").write_text(commit)
            staged.replace(self._root / "refs/main")
        return folder

    def _fetch(self, commit: str, names: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        with self._explaining(), _closing_bars() as bar:
            place = snapshot_download(
                self._name, revision=commit, allow_patterns=patterns, tqdm_class=bar
            )
        folder = Path(place)
        for name in names:  # when the hub fails, that call may return whatever is cached
            if not (folder / name).exists():
                raise CheckpointError(f"could not download {name} of {self._name!r}")
        return folder

    def _require(self, present: bool, name: str) -> None:
        if not present:
            raise CheckpointError(
                f"{self._name!r} has no {name}; "
                "if it holds GGUF files, download one and give its path"
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn the hub client's errors into a `CheckpointError` of one line."""
        from huggingface_hub import errors

        name = repr(self._name)
        try:
            yield
        except errors.GatedRepoError as error:
            message = f"{name} is gated: accept its terms on huggingface.co and set HF_TOKEN"
            raise CheckpointError(message) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            message = f"{name} is neither a folder nor a model on huggingface.co that you can read"
            raise CheckpointError(message) from error
        except Exception as error:  # the hub's transport errors share no base class
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise CheckpointError(f"could not download {name}: {reason}") from error


@contextmanager
def _closing_bars() -> Iterator[type[Any]]:
    """Yield a class of progress bars that are all erased when the block ends.

    The hub's client leaves its own open, and they are drawn again whenever they are collected.
    """
    from huggingface_hub.utils.tqdm import tqdm

    with ExitStack() as bars:

        class Bar(tqdm):
            def __init__(self, *args: Any, **keywords: Any) -> None:
                super().__init__(*args, **keywords | {"leave": False})  # type: ignore[no-untyped-call]
                bars.callback(self.close)

        yield Bar


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """Return the names that match a glob pattern.

    `*` does not match a slash, since subfolders hold exports and training states.
    """
    return [
        name
        for name in names
        if any(name.count("/") == it.count("/") and fnmatchcase(name, it) for it in patterns)
    ]
