"""Resolves a model's name to a local path, downloading missing files from the hub."""

import glob
import os
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias
from urllib.parse import quote

from whimbrel.checkpoint import sentence_files
from whimbrel.checkpoint.file import RemoteFile
from whimbrel.checkpoint.gguf_names import choose_files, model_files
from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.source import Source, parse_name
from whimbrel.checkpoint.tekken_file import TEKKEN_FILE
from whimbrel.checkpoint.tensor_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    INDEX,
    PICKLED,
    SINGLE,
    indexed_files,
)
from whimbrel.checkpoint.tiktoken_file import TIKTOKEN_FILE
from whimbrel.checkpoint.tokenizer_files import TOKENIZER_FILES
from whimbrel.core.errors import CheckpointError, SettingsError

Preview: TypeAlias = Path | list[RemoteFile]
"""A model that may lack its weights: a folder, a GGUF file, or the parts of one on the hub."""

_Need: TypeAlias = Literal["model", "draft", "config", "tokenizer"]

# Data only: code in a repository is never fetched, let alone run.
_TEMPLATES = "additional_chat_templates/*.jinja"
_FETCHED = ("*.json", "*.jinja", "LICENSE*", TIKTOKEN_FILE, _TEMPLATES, *sentence_files.FILES)
# Of those, the ones that we read. A cached copy that lacks one of them is not complete.
_CONFIG_FILES = (
    *("config.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json"),
    *sentence_files.SETTINGS_FILES,
    ADAPTER_CONFIG,
)
# If these cannot be fetched, the model still runs text, and refuses images.
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")
_MODEL_FILES = (
    *(*_CONFIG_FILES, *sentence_files.FILES, "generation_config.json"),
    *(*TOKENIZER_FILES, *_IMAGE_FILES),
)
# Nearly every model has these, so with no list of its files they are assumed to exist.
_USUAL_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
_TIMEOUT_SECONDS = 10


def locate(
    model: str,
    source: Source = Source(),  # noqa: B008 (frozen)
    *,
    weights: bool = True,
    check: Callable[[Preview], object] | None = None,
    is_draft: bool = False,
    tokenizer_only: bool = False,
) -> Path:
    """Return a local path unchanged, or a hub model's snapshot, or the GGUF file in that.

    A hub model is given by its name or its address. A cached copy that is known to be complete
    needs no network. `check` may refuse a download before the weights are fetched. A draft needs
    no tokenizer, and may have its weights in PyTorch's format.
    """
    need: _Need = "tokenizer" if tokenizer_only else "draft" if is_draft else "model"
    weights = weights and not tokenizer_only
    path = _local(model, source) or _Repository(model, source, need, weights).snapshot(check)
    if not isinstance(path, Path):
        raise SettingsError(f"load_format dummy needs a config.json, but {model} is a GGUF file")
    return path


def preview(model: str, source: Source) -> Preview:
    """Find a model, downloading nothing but config.json and the quantisation settings."""
    return _local(model, source) or _Repository(model, source, "config", False).snapshot(None)


def pull(model: str, source: Source, check: Callable[[Preview], object]) -> Path:
    """Download what the hub has now for a model, whatever the cache holds."""
    if model.startswith((".", "/", "~")):
        raise CheckpointError(f"{model!r} is a path, but pull takes a name on huggingface.co")
    path = _Repository(model, source, "model", True).newest(check)
    assert isinstance(path, Path)
    return path


def _local(model: str, source: Source) -> Path | None:
    try:
        if not (model and (path := Path(model).expanduser()).exists()):
            return None
        if path.is_dir():
            next(path.iterdir(), None)  # fails if it may not be read
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise CheckpointError(f"cannot open the model {model!r:.80}: {reason}") from error
    if source.revision not in (None, "main"):
        raise SettingsError(f"revision is for a model on huggingface.co, but {path} is a path")
    return path


class _Repository:
    """A model on the hub, and its copy in the cache, which other programs may have part-filled."""

    def __init__(self, model: str, source: Source, need: _Need, weights: bool) -> None:
        from huggingface_hub import constants

        self._name, self._revision, self._gguf = parse_name(model, source)
        self._need, self._needs_weights = need, weights
        self._cache = Path(source.download_dir or constants.HF_HUB_CACHE).expanduser()
        self._root = self._cache / f"models--{self._name.replace('/', '--')}"

    def snapshot(self, check: Callable[[Preview], object] | None) -> Preview:
        """Return a complete snapshot, from the cache if it has one or the download fails."""
        cached = self._cached_snapshot()
        listing = self._cached_listing(cached) if cached else None
        with suppress(CheckpointError):  # a tag that this list lacks may be in the hub's
            if cached and listing and not self._missing(cached, listing):
                return self._model_in(cached, listing)
        try:
            commit, current = self._ask()
            if cached and cached.name == commit:
                listing = current
            return self._download(commit, current, check)
        except CheckpointError as error:  # no network, no token, or a read-only cache
            if cached is None:
                raise
            listing = listing or self._assumed_listing(cached)
            if missing := [it for it in self._missing(cached, listing) if it not in _IMAGE_FILES]:
                raise CheckpointError(f"{error}; its cached copy lacks {missing[0]}") from error
            return self._model_in(cached, listing)

    def newest(self, check: Callable[[Preview], object]) -> Preview:
        return self._download(*self._ask(), check)

    def _cached_snapshot(self) -> Path | None:
        with suppress(OSError, ValueError):
            ref = self._root / "refs" / self._revision
            folder = self._root / "snapshots" / (ref.read_text() if ref.exists() else ref.name)
            return folder if folder.is_dir() else None
        return None

    def _gguf_files(self, listing: Collection[str]) -> list[str]:
        """Return the parts of the GGUF file to load, or nothing for a folder of safetensors."""
        is_folder = "config.json" in listing and _matching(listing, ["*.safetensors", PICKLED])
        is_folder = is_folder or _adapter_files(listing)
        if self._need != "tokenizer" and (self._gguf or (not is_folder and model_files(listing))):
            return choose_files(self._name, listing, self._gguf)
        return []

    def _model_in(self, snapshot: Path, listing: Collection[str]) -> Path:
        parts = self._gguf_files(listing)
        return snapshot / parts[0] if parts else snapshot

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
        if (snapshot / ADAPTER_CONFIG).exists():  # which may come with none of them
            names = []
        if any((snapshot / name).exists() for name in (TIKTOKEN_FILE, TEKKEN_FILE)):  # stand-ins
            names = [name for name in names if name != "tokenizer.json"]
        names += [path.name for path in snapshot.iterdir()]
        names += [str(path.relative_to(snapshot)) for path in snapshot.glob("*/**/*.gguf")]
        return [*names, INDEX] if any(snapshot.glob("model-*-of-*.safetensors")) else names

    def _missing(self, snapshot: Path, listing: Collection[str]) -> list[str]:
        needed = self._gguf_files(listing) or self._settings(listing)
        if self._needs_weights and not self._gguf_files(listing):
            needed += self._weights(snapshot, listing) or [SINGLE]
        return [name for name in needed if not (snapshot / name).exists()]

    def _settings(self, listing: Collection[str]) -> list[str]:
        """Return the files beside the weights that will be read."""
        tekken = [] if "tokenizer.json" in listing else [TEKKEN_FILE]
        if self._need == "tokenizer":
            return _matching(listing, [*TOKENIZER_FILES, *tekken])
        patterns = [*_MODEL_FILES, *tekken] if self._need == "model" else _CONFIG_FILES
        return [_main_file(listing), *_matching(listing, patterns)]

    def _weights(self, snapshot: Path, listing: Collection[str]) -> list[str]:
        """Return the weight files. An adapter's are enough, since it names its base model."""
        others = [name for name in listing if name not in ADAPTER_FILES]
        return _adapter_files(listing) or self._shards(snapshot, others)

    def _shards(self, snapshot: Path, listing: Collection[str]) -> list[str]:
        """Return the weight files that `shard_paths` will choose, and no other copies."""
        if SINGLE in listing:
            return [SINGLE]
        if INDEX in listing:
            return indexed_files(snapshot / INDEX) if (snapshot / INDEX).exists() else [INDEX]
        shards = _matching(listing, ["*.safetensors"])
        shards = [name for name in shards if not name.startswith("consolidated")]
        return shards or _matching(listing, [PICKLED] if self._need == "draft" else [])

    def _ask(self) -> tuple[str, list[str]]:
        """Ask the hub for the newest commit and its files. `model_info` would not retry a 429."""
        from huggingface_hub import constants
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_backoff,
            validate_repo_id,
        )

        at = "" if self._revision == "main" else f"/revision/{quote(self._revision, safe='')}"
        with self._explaining():
            validate_repo_id(self._name)
            reply = http_backoff(
                "GET",
                f"{constants.ENDPOINT}/api/models/{self._name}{at}",
                headers=build_hf_headers(),
                timeout=_TIMEOUT_SECONDS,
                retry_on_status_codes=429,
                retry_on_exceptions=(),  # with no network, a cached copy should start at once
            )
            hf_raise_for_status(reply)
            facts = reply.json()
            return facts["sha"], [file["rfilename"] for file in facts["siblings"]]

    def _download(
        self, commit: str, listing: list[str], check: Callable[[Preview], object] | None
    ) -> Preview:
        if parts := self._gguf_files(listing):
            for name in parts:
                self._require(name in listing, name)
            remote = [RemoteFile(name, partial(self._stream, commit, name)) for name in parts]
            if not self._needs_weights:
                return remote
            if check:
                check(remote)
            folder = self._fetch(commit, parts)
        else:
            self._require(
                self._need == "tokenizer" or _main_file(listing) in listing, "config.json"
            )
            if self._need in ("config", "tokenizer"):
                names = self._settings(listing)
                self._require(bool(names), "tokenizer.json")
                folder = self._fetch(commit, names)
                if self._cached_snapshot():  # which may be whole, so the branch stays there
                    return folder
            else:
                folder = self._fetch(commit, _matching(listing, _FETCHED))
            if check:
                check(folder)
            if self._needs_weights:
                names = self._weights(folder, listing)
                self._require(bool(names), "*.safetensors")
                self._fetch(commit, names)
        self._move_branch(commit)
        return self._model_in(folder, listing)

    def _move_branch(self, commit: str) -> None:
        """A download by commit leaves the branch alone. It moves last, to a copy that is whole."""
        if self._revision == commit:
            return
        with suppress(OSError):  # the cache may be read-only
            (ref := self._root / "refs" / self._revision).parent.mkdir(parents=True, exist_ok=True)
            (staged := self._root / f"ref.{os.getpid()}").write_text(commit)
            staged.replace(ref)

    def _stream(self, commit: str, name: str) -> Generator[bytes, None, None]:
        """Yield a file's bytes as they arrive. Closing the generator ends the transfer."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        url, headers = hf_hub_url(self._name, name, revision=commit), build_hf_headers()
        with (
            self._explaining(),
            get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as reply,
        ):
            hf_raise_for_status(reply)
            yield from reply.iter_bytes()

    def _fetch(self, commit: str, names: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        with self._explaining(), _closing_bars() as bar:
            place = snapshot_download(
                self._name,
                revision=commit,
                cache_dir=self._cache,
                allow_patterns=patterns,
                tqdm_class=bar,
            )
        folder = Path(place)
        for name in names:  # when the hub fails, that call may return whatever is cached
            if not (folder / name).exists():
                raise CheckpointError(f"could not download {name} of {self._name!r}")
        return folder

    def _require(self, present: bool, name: str) -> None:
        if not present:
            raise CheckpointError(f"{self._name!r} has no {name}")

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
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{name} has no revision {self._revision!r}") from error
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


def _adapter_files(listing: Collection[str]) -> list[str]:
    """Return the file with an adapter's weights, if there is one."""
    return [name for name in ADAPTER_FILES if name in listing and ADAPTER_CONFIG in listing][:1]


def _main_file(listing: Collection[str]) -> str:
    is_bare_adapter = ADAPTER_CONFIG in listing and "config.json" not in listing
    return ADAPTER_CONFIG if is_bare_adapter else "config.json"


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """Return the names that match a glob pattern.

    `*` does not match a slash, since subfolders hold exports and training states.
    """
    return [
        name
        for name in names
        if any(name.count("/") == it.count("/") and fnmatchcase(name, it) for it in patterns)
    ]
