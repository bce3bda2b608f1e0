"""One run of `whimbrel quantize`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from whimbrel.backends.reference import ReferenceBackend
from whimbrel.checkpoint import Checkpoint, Source
from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.hub import Preview, locate
from whimbrel.checkpoint.shapes import ShapeCheckpoint
from whimbrel.checkpoint.tensor_files import holds_adapter
from whimbrel.core import host
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.layers.scope import Scope
from whimbrel.loader.footprint import least_bytes
from whimbrel.models import find_model
from whimbrel.models.decoder import DecoderConfig
from whimbrel.ops.tensor import BFLOAT16, Array
from whimbrel.ops.weights import Dense
from whimbrel.quantize import calibration, output
from whimbrel.quantize.layer import quantize_layer
from whimbrel.quantize.observer import LabellingCheckpoint, ObservedLayer

Advance = Callable[[], object]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""A function that opens a progress bar, given its label and its total."""

GROUP_SIZES = (128, 64, 32)  # those that other engines' AWQ kernels take too
# The families whose blocks have the norms and linears that scaling expects.
_FAMILIES = {"llama", "ministral", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"}
_FAMILIES |= {"granite", "granitemoe", "granitemoeshared", "smollm3"}


def _silent(label: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda: None)


class Job:
    """Quantises one model. The constructor makes every check that needs no calibration."""

    def __init__(
        self,
        model: str,
        group_size: int | None = None,
        source: Source = Checkpoint.source,
        *,
        writes: bool = False,
    ) -> None:
        """`writes` says that the model will write its own calibration text."""

        def check(found: Preview) -> None:
            config = _read_config(found)
            if writes and isinstance(found, Path):
                _check_room(ShapeCheckpoint(found), config)

        if group_size not in (None, *GROUP_SIZES):
            raise SettingsError(f"the group size must be 32, 64 or 128, not {group_size}")
        folder = locate(model, source, check=check)
        self._config = config = _read_config(folder)
        self._checkpoint = checkpoint = LabellingCheckpoint(folder)
        self._sample_tokens = min(calibration.SAMPLE_TOKENS, config.context)

        self._outside = self._read_outside_layers()
        embedding = next(iter(self._outside.values()))
        self._dtype = BFLOAT16 if embedding.dtype == BFLOAT16 else np.dtype(np.float16)
        self._routers: list[str] = []
        shapes: dict[str, tuple[int, int]] = {}
        for layer in self._layers():
            for linear in layer.linears:
                if linear.is_router:
                    self._routers.append(linear.name)
                else:
                    shapes |= {part.name: part.shape for part in linear.parts}
        checkpoint.check_all_used()  # or the output would silently lack them
        self.group_size = _fitting_group_size(shapes, group_size)

    def run(self, target: Path, text: str | None = None, progress: Progress = _silent) -> None:
        """Calibrate on `text`, or else on the model's own writing, and write the folder."""
        checkpoint = self._checkpoint
        with output.new_folder(target) as folder, checkpoint.unchanging():
            if text is not None:
                samples = calibration.from_text(checkpoint, text, self._sample_tokens)
            else:
                with progress("calibration text", calibration.SAMPLES) as advance:
                    model = str(checkpoint.folder)
                    samples = calibration.generate(model, checkpoint, self._sample_tokens, advance)
            with progress("layers", self._config.num_hidden_layers) as advance:
                output.write_tensors(folder, map(self._stored, self._tensors(samples, advance)))
            output.write_settings(folder, checkpoint.folder, self._new_config())

    def _read_outside_layers(self) -> dict[str, Array]:
        """Read the tensors that stay in float, the embedding first.

        A model with tied embeddings may store either the embedding or the LM head.
        """
        checkpoint, config = self._checkpoint, self._config
        modules = ["model.embed_tokens", "lm_head"]
        if config.tie_word_embeddings:
            modules = list(filter(checkpoint.has, modules)) or modules
        tensors = {}
        for module in modules:
            weight = checkpoint.matrix(module, config.vocab_size, config.hidden_size)
            assert isinstance(weight, Dense)
            tensors[f"{module}.weight"] = weight.values
            tensors |= {} if weight.bias is None else {f"{module}.bias": weight.bias}
        checkpoint.vectors = tensors
        checkpoint.vector("model.norm.weight", config.hidden_size)
        return tensors

    def _layers(self) -> Iterator[ObservedLayer]:
        for index in range(self._config.num_hidden_layers):
            yield ObservedLayer(self._config, self._checkpoint, index, self._sample_tokens)

    def _tensors(self, samples: list[list[int]], advance: Advance) -> Iterator[tuple[str, Array]]:
        """Yield the output's tensors by name, calibrating and quantising a layer at a time."""
        embedding = next(iter(self._outside.values()))
        hidden = embedding[np.concatenate(samples)].astype(np.float32)
        hidden *= self._config.scales.embedding
        for layer in self._layers():
            layer.run(hidden, [len(sample) for sample in samples])
            yield from quantize_layer(layer, self.group_size)
            advance()
        yield from self._outside.items()

    def _stored(self, named: tuple[str, Array]) -> tuple[str, Array]:
        """Cast a float tensor to the output's type, and refuse one that overflows it."""
        name, tensor = named
        if not name.endswith((".weight", ".bias")) or tensor.dtype == self._dtype:
            return named
        with np.errstate(over="ignore"):
            stored = tensor.astype(self._dtype)
        if not np.isfinite(stored).all():
            raise CheckpointError(f"tensor {name} does not fit {self._dtype.name}")
        return name, stored

    def _new_config(self) -> Json:
        config = self._checkpoint.config
        dtypes = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
        settings = {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": [*self._routers, "lm_head"] if self._routers else None,
        }
        return config | dict.fromkeys(dtypes, self._dtype.name) | {"quantization_config": settings}


def _check_room(shapes: Checkpoint, config: DecoderConfig) -> None:
    needed = least_bytes(config.build, Scope(ReferenceBackend("bfloat16"), shapes, "int8", 1))
    if needed > (free := host.free_memory()):
        raise SettingsError(
            f"to write its calibration text, the model needs at least {needed / 2**30:.1f} GiB, "
            f"but {free / 2**30:.1f} GiB is free: use --calibration"
        )


def _read_config(folder: Preview) -> DecoderConfig:
    if not (isinstance(folder, Path) and folder.is_dir()):
        raise CheckpointError("this model is a file, but quantize needs a checkpoint folder")
    if holds_adapter(folder):
        raise CheckpointError("this model holds a LoRA adapter: merge it with PEFT first")
    checkpoint = FolderCheckpoint(folder)
    if checkpoint.is_quantized:
        raise CheckpointError("this model is already quantised: start from its float weights")
    family = find_model(checkpoint.config)
    if checkpoint.config["model_type"] not in _FAMILIES or not issubclass(family, DecoderConfig):
        name = family.__name__.removesuffix("Config")
        raise CheckpointError(f"quantize does not support {name} models")
    return family.read(checkpoint.config)


def _fitting_group_size(shapes: dict[str, tuple[int, int]], wanted: int | None) -> int:
    """Check the group size `wanted`, or choose the largest that divides every module's inputs."""
    for name, (rows, _) in shapes.items():
        if rows % 8:
            raise CheckpointError(f"AWQ packs outputs by eight, but {name} has {rows}")
    fitting = [size for size in GROUP_SIZES if not any(k % size for _, k in shapes.values())]
    size = wanted or (fitting or GROUP_SIZES[-1:])[0]
    for name, (_, columns) in shapes.items():
        if columns % size:
            advice = f": use --group-size {fitting[0]}" if fitting else ""
            raise SettingsError(f"{name} has {columns} inputs, no multiple of {size}{advice}")
    return size
