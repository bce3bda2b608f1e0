"""Gives the matrices that `--quantization` applies to their values: from the cache, or anew."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np

from whimbrel.backends.cpu import CpuBackend, instruction_set
from whimbrel.backends.cpu.feedback import Rounder
from whimbrel.core.errors import CheckpointError
from whimbrel.core.host import usable_cores
from whimbrel.core.progress import progress_meter
from whimbrel.core.settings import WEIGHT_CACHE_SIZE, EngineSettings
from whimbrel.layers.scope import Scope
from whimbrel.loader.sample import run_sample, sample_shape, sample_tokens
from whimbrel.loader.weight_cache import CacheEntry, cache_folder
from whimbrel.models import Model
from whimbrel.models.base import ModelConfig
from whimbrel.ops.backend import Backend
from whimbrel.ops.deferred import DeferredRounding

# The flags that change the packed bytes, or the arithmetic of the sample.
_FLAGS = (
    *("quantization", "calibrate", "kv_cache_dtype", "indexer_dtype"),
    *("tp", "dp", "ep", "takes_adapters", "cpu_experts", "attention_backend"),
)


class Rounding:
    """Rounds one rank's model. On a back end that rounds as it packs, it has nothing to do.

    It is made before the model is built, and `finish` is called after.
    """

    def __init__(self, ops: Backend, config: ModelConfig, settings: EngineSettings) -> None:
        self._config, self._settings, self._deferred = config, settings, None
        self._is_real = settings.load_format != "dummy"
        # The sample is text, which a model with an encoder cannot run alone.
        calibrates = settings.quantization == "int4" and settings.calibrate
        calibrates = calibrates and not config.has_encoder
        if settings.quantization:
            self._deferred = ops.defer_rounding(calibrates=calibrates)
        runs_sample = self._deferred and calibrates
        self._tokens = np.zeros(sample_shape(config) if runs_sample else (0, 0), np.int32)

    @property
    def positions(self) -> int:
        """The positions that the model must have room for, whatever its context."""
        return int(self._tokens.shape[1])

    @property
    def sample(self) -> bytes:
        """The tokens that the weights were calibrated on, once `finish` has run. Often none."""
        return self._tokens.tobytes()

    def finish(self, scope: Scope) -> None:
        """Complete the model that has just been built with `scope`."""
        if not (deferred := self._deferred):
            return
        deferred.close()
        if scope.ranks.least(int(not deferred.needs_sample)):  # on no rank
            self._tokens = self._tokens[:0]
        if scope.ranks.least(int(not deferred.targets)):  # as in a quantised checkpoint
            return
        # The sample is kept too, since an update may need it once the tokenizer's file is gone.
        sample = self._tokens.reshape(-1).view(np.uint8)
        entry = self._entry(scope, deferred, [len(it) for it in (sample, *deferred.buffers())])
        threads = self._settings.threads or usable_cores()
        cached = entry.read(threads) if entry else None
        if scope.ranks.least(int(bool(cached))):  # since the sample needs every rank
            assert entry and cached
            sample[...] = cached[0]
            deferred.adopt(cached[1:])
            scope.ops.mapped_bytes = entry.size * scope.ranks.neighbours
            return
        del cached
        if self._tokens.size:
            self._tokens[...] = sample_tokens(scope.checkpoint, self._config)
        # Dummy weights are rotated, to run as fast as real ones. Only an update needs their sample.
        self._round(scope, deferred, runs_sample=self._is_real and bool(self._tokens.size))
        if entry:
            scope.checkpoint.check_unchanged()
            entry.write([sample, *deferred.buffers()], threads, scope.ranks.neighbours)

    def repeat(self, scope: Scope) -> None:
        """Calibrate again, after an update of any weight."""
        if not (self._deferred and self._tokens.size):
            return
        try:
            self._round(scope, self._deferred, runs_sample=True)
        except CheckpointError:
            try:
                scope.checkpoint.check_unchanged()
            except CheckpointError as error:
                raise CheckpointError(
                    "int4 is calibrated again from all floats, and the loaded files have changed: "
                    "give every matrix, with finite values"
                ) from error
            raise

    def _round(self, scope: Scope, deferred: DeferredRounding, *, runs_sample: bool) -> None:
        model = next(it.built for it in scope.journal.builds if it.role == "model")
        assert isinstance(model, Model)
        sample = partial(run_sample, model, scope, self._tokens) if runs_sample else None
        title = f"weights: rounding to {self._settings.quantization}"
        with (
            _host_of(scope.ops, self._settings.threads) as host,
            progress_meter(title, is_shown=scope.ranks.world.place.at == 0) as advance,
        ):
            deferred.round(sample, partial(Rounder, host.native), advance)

    def _entry(
        self, scope: Scope, deferred: DeferredRounding, sizes: list[int]
    ) -> CacheEntry | None:
        settings, checkpoint = self._settings, scope.checkpoint
        if not (settings.weight_cache and self._is_real and (folder := cache_folder())):
            return None
        files = checkpoint.weight_files
        name = (
            [str(file.path.resolve()) for file in files],
            [getattr(settings, flag) for flag in _FLAGS],
            scope.ranks.world.place,
            deferred.arithmetic,
            instruction_set(),  # with which `Rounder` runs
        )
        # The fingerprint covers the configs and the tokenizer, but only samples the weights.
        stamps = [(file.stamp, file.path.stat().st_ctime_ns) for file in files]
        key = checkpoint.fingerprint(), checkpoint.config, stamps, _installation()
        return CacheEntry(folder, name, key, sizes, settings.weight_cache_size or WEIGHT_CACHE_SIZE)


@contextmanager
def _host_of(ops: Backend, threads: int | None) -> Iterator[CpuBackend]:
    """The threads that calibrated matrices are rounded on. A GPU's last only for the block."""
    if isinstance(ops, CpuBackend):
        yield ops
        ops.native.free_scratch()
    else:
        with closing(CpuBackend("bfloat16", threads)) as host:
            yield host


@cache
def _installation() -> object:
    """What tells this copy of Whimbrel from any other: a version number would miss an edit."""
    stamps = []
    for folder, _, names in os.walk(Path(__file__).parents[1]):
        for name in names:
            if name.endswith((".py", ".so", ".txt")):
                status = Path(folder, name).stat()
                stamps.append((name, status.st_size, status.st_mtime_ns))
    return sorted(stamps), np.__version__
