"""Lists and removes the models in Hugging Face's cache, which other programs share."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    CacheNotFound,
    HFCacheInfo,
    constants,
    scan_cache_dir,
)

from whimbrel.checkpoint.gguf_names import model_files, part_names, tagged
from whimbrel.checkpoint.source import Source, parse_name
from whimbrel.core.errors import CheckpointError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """One GGUF model of a repository, or else all its other files, in every cached revision."""

    name: str  # as `MODEL` takes it
    repository: CachedRepoInfo
    gguf: str | None  # the path of its first part
    files: frozenset[CachedFileInfo]

    @property
    def size(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    @property
    def modified(self) -> float:
        return max((file.blob_last_modified for file in self.files), default=0)


class Downloads:
    """What the cache held when this was made."""

    def __init__(self, download_dir: str | None) -> None:
        self._folder = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
        self._cache: HFCacheInfo
        self.all: list[Download] = []
        try:
            self._cache = scan_cache_dir(self._folder)
        except CacheNotFound:
            return
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read the cache {self._folder}: {error}") from error
        for warning in self._cache.warnings:
            logger.warning("left out: %s", warning)
        models = (each for each in self._cache.repos if each.repo_type == "model")
        self.all = sorted((it for each in models for it in _split(each)), key=lambda it: it.name)

    def find(self, model: str) -> Download:
        """The one download that `model` names. Nothing is guessed, since it may be removed."""
        repository, revision, wanted = parse_name(model, Source())
        if revision != "main":
            raise CheckpointError(f"all revisions are removed together: give {repository} alone")
        own = [each for each in self.all if each.repository.repo_id == repository]
        if wanted:
            found = [it for it in own if it.gguf and it.gguf == part_names(wanted)[0]]
            found = found or [it for it in own if it.gguf and tagged([it.gguf], wanted)]
        else:
            found = [each for each in own if not each.gguf] or own
        if not found:
            raise CheckpointError(f"{model!r} is not among the downloads in {self._folder}")
        if len(found) > 1:
            names = ", ".join(each.name for each in found)
            raise CheckpointError(f"{model!r} could be any of {names}: give one of those")
        return found[0]

    def remove(self, download: Download) -> None:
        repository = download.repository
        # Only this repository: the hub finds a revision by its hash, which a fork has too.
        cache = replace(self._cache, repos=frozenset([repository]))
        others = {file for each in repository.revisions for file in each.files} - download.files
        home = repository.repo_path
        for folder in {file.file_path.parent for file in download.files}:
            if not folder.resolve().is_relative_to(home.resolve()):
                raise CheckpointError(f"{folder} leads out of the cache, so nothing was removed")
        # A download that is under way has no row yet, and may be another GGUF model's.
        has_unfinished = download.gguf and any(home.glob("blobs/*.incomplete"))
        try:
            if not (others or has_unfinished):
                cache.delete_revisions(*(it.commit_hash for it in repository.revisions)).execute()
            else:
                blobs = {it.blob_path for it in download.files} - {it.blob_path for it in others}
                for file in download.files:
                    file.file_path.unlink()
                # A link may lead out of the cache, to a file that is the user's.
                own = frozenset(it for it in blobs if it.parent == home / "blobs")
                replace(cache.delete_revisions(), blobs=own).execute()
        except OSError as error:
            raise CheckpointError(f"cannot remove {download.name}: {error}") from error
        if any(file.file_path.exists() for file in download.files):  # the hub only warns
            raise CheckpointError(f"cannot remove {download.name} from {home}")


def _split(repository: CachedRepoInfo) -> list[Download]:
    paths = {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repository.revisions
        for file in revision.files
    }
    downloads, rest = [], set(paths)
    for first in model_files(paths.values()):
        files = frozenset(file for file, path in paths.items() if part_names(path)[0] == first)
        downloads.append(Download(f"{repository.repo_id}/{first}", repository, first, files))
        rest -= files
    if rest or not downloads:
        downloads.append(Download(repository.repo_id, repository, None, frozenset(rest)))
    return downloads
