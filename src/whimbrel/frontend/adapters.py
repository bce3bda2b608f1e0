"""The LoRA adapters that requests may use."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from whimbrel.checkpoint import Checkpoint, Source, open_adapter, open_checkpoint
from whimbrel.checkpoint.adapter import PeftAdapter
from whimbrel.core.adapters import AdapterWeights, LoRARequest
from whimbrel.core.errors import CheckpointError, RequestError
from whimbrel.executor.messages import ShareAdapter
from whimbrel.frontend.client import EngineClient
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.job import Job
from whimbrel.loader.adapters import fit_adapter
from whimbrel.models import read_config

LoraLike = LoRARequest | str | None
"""An adapter's place, or its name in `lora_modules`, or none."""


class Named(NamedTuple):
    path: str  # as it was given
    weights: AdapterWeights


class AdapterRegistry:
    """Reads and checks adapters, and keeps them by name.

    The engine gets an adapter with the first job that uses it, and keeps it for as long as it is
    here or a request is open with it. So a name can be dropped or replaced at any time.
    """

    def __init__(self, client: EngineClient, checkpoint: Checkpoint) -> None:
        """This refuses what it can of `lora_modules` before the model loads."""
        self._client, self._config = client, checkpoint.config
        self._source = Source.of(client.settings)
        self.named: dict[str, Named] = {}
        self._recent: dict[str, tuple[PeftAdapter, AdapterWeights]] = {}  # by path, oldest first
        self._shared: set[bytes] = set()  # the digests of those that the engine has
        self._lock = threading.Lock()
        for path in client.settings.adapter_paths.values():
            open_adapter(path, self._source)

    def start(self) -> None:
        """Read `lora_modules`, once the model has loaded."""
        for name, path in self._client.settings.adapter_paths.items():
            self.named[name] = self.read(path)

    def read(self, path: str) -> Named:
        """Read an adapter, to be put into `named`. It may run on any thread."""
        return Named(path, self._fit(path)[1])

    def resolve(
        self, given: LoraLike | Sequence[LoraLike], prompts: int
    ) -> list[AdapterWeights | None]:
        """The adapter of each prompt, from a `lora_request` for all of them or a list."""
        each = list(given) if isinstance(given, list | tuple) else [given] * prompts
        if len(each) != prompts:
            message = f"there are {prompts} prompts but {len(each)} in lora_request"
            raise RequestError(message, "lora_request")
        for own in each:
            if not isinstance(own, LoraLike):
                message = f"lora_request must be a LoRARequest or a name, not {own!r:.40}"
                raise RequestError(message, "lora_request")
        found = {own: self._find(own) for own in dict.fromkeys(each) if own is not None}
        return [found.get(own) for own in each]

    def submit(self, job: Job) -> Handle:
        """Submit a job, after any of its adapters that the engine lacks."""
        if not (job.adapters or self._shared):
            return self._client.submit(job)
        with self._lock:
            self._client.check()
            for adapter in job.adapters:
                if adapter.digest not in self._shared:
                    self._client.share(ShareAdapter(adapter.digest, adapter))
                    self._shared.add(adapter.digest)
            handle = self._client.submit(job)
        self.release_unused()
        return handle

    def release_unused(self) -> None:
        """Let the engine free the adapters that are gone from here, unless a request has them."""
        with self._lock:
            kept = (each[1].digest for each in (*self.named.values(), *self._recent.values()))
            if gone := self._shared.difference(kept):
                for digest in gone - self._client.open_adapters:
                    self._client.share(ShareAdapter(digest, None))
                    self._shared.remove(digest)

    def _find(self, given: object) -> AdapterWeights:
        if isinstance(given, LoRARequest):
            return self._at(os.fspath(given.lora_path))
        if given not in self.named:
            raise RequestError(f"lora_modules has no adapter {given!r:.80}", "lora_request")
        return self.named[str(given)].weights

    def _at(self, path: str) -> AdapterWeights:
        """The adapter that is at `path` now. A few are remembered."""
        current = None
        if known := self._recent.get(path):
            with suppress(CheckpointError):
                known[0].check_unchanged()
                current = known
        current = current or self._fit(path)
        with self._lock:
            self._recent.pop(path, None)
            self._recent[path] = current
            if len(self._recent) > 2 * self._client.settings.max_loras:
                del self._recent[next(iter(self._recent))]
        return current[1]

    def _fit(self, path: str) -> tuple[PeftAdapter, AdapterWeights]:
        client, translate = self._client, read_config(self._config).tensor_name
        if client.limits.adapters is None:
            raise RequestError("lora_request needs enable_lora=True", "lora_request")

        def open_base() -> Checkpoint:
            base = open_checkpoint(client.model, client.settings.load_format, source=self._source)
            base.rename(translate)
            return base

        adapter = open_adapter(path, self._source)
        adapter.rename(translate)
        return adapter, fit_adapter(adapter, client.limits.adapters, open_base)
