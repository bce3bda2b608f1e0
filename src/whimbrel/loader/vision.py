"""Loads a multimodal checkpoint's vision tower, or finds why its model reads only text."""

import logging
from contextlib import suppress
from dataclasses import replace

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.cache import ImageCapacity
from whimbrel.core.errors import CheckpointError
from whimbrel.core.memory import MIB
from whimbrel.core.request import TEXT_ONLY
from whimbrel.core.settings import Capacity, EngineSettings
from whimbrel.distributed.ranks import Ranks
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.rope import MultiRope
from whimbrel.layers.scope import Scope
from whimbrel.loader.footprint import least_bytes
from whimbrel.models.base import ModelConfig
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.vision import VisionConfig, read_vision, vision_family
from whimbrel.runner.images import Vision

logger = logging.getLogger(__name__)

_CACHED_TOKENS = 8192  # of images' features, or more if one image can have more


def tower_bytes(scope: Scope, text: ModelConfig, settings: EngineSettings) -> int:
    """A lower bound on the weights of the tower that would load, from config.json alone."""
    config = scope.checkpoint.config
    with suppress(ValueError):  # for which `VisionLoader` leaves the tower out
        if settings.max_images and (family := vision_family(config)):
            assert isinstance(text, DecoderConfig)
            return _weigh(family.read(config, {}), _tower_scope(scope), text)
    return 0


def _tower_scope(scope: Scope) -> Scope:
    # Four bits cost a tower more accuracy than they save memory.
    quantization = "int8" if scope.quantization == "int4" else scope.quantization
    return replace(scope.without_adapters(), quantization=quantization, ranks=Ranks())


def _weigh(config: VisionConfig, scope: Scope, text: DecoderConfig) -> int:
    return least_bytes(lambda counting: config.build(counting, text.hidden_size), scope)


class VisionLoader:
    """Loads a tower beside a text model. Nothing that is wrong with it keeps text from running.

    `refusal` ends the sentence that a request with an image gets, and is empty if images work.
    """

    def __init__(
        self, checkpoint: Checkpoint, text: ModelConfig, settings: EngineSettings, wanted: Capacity
    ) -> None:
        self._text, self._wanted = text, wanted
        self._config: VisionConfig | None = None
        self.vision: Vision | None = None
        self.refusal = TEXT_ONLY
        if not settings.max_images:
            self.refusal += ", since images were turned off at its start"
            return
        try:
            if config := read_vision(checkpoint, settings):
                self._check(config, settings)
                self._config = config
        except CheckpointError as error:
            self._give_up(error)

    @property
    def spare_positions(self) -> int:
        """The rows that RoPE's table needs past the context, for the image tokens of a step."""
        return self._wanted.step_tokens if self._config and self._config.mrope_section else 0

    def load(self, scope: Scope) -> None:
        if not (config := self._config):
            return
        own, text, step_tokens = _tower_scope(scope), self._decoder, self._wanted.step_tokens
        free = scope.ranks.least(scope.ops.free_memory() // scope.ranks.neighbours)
        try:
            if free < 2 * scope.checkpoint.nbytes and free < (size := _weigh(config, own, text)):
                raise CheckpointError(f"no memory is left for its tower of {size / MIB:,.0f} MiB")
            tower = own.journal.build(lambda scope: config.build(scope, text.hidden_size), own)
        except ValueError as error:  # also from a back end that cannot hold the tower's format
            self._give_up(error)
            return
        self.vision = Vision(tower, config.outputs * text.hidden_size, step_tokens)
        self.refusal = ""
        if mrope := self._mrope(config):
            table = scope.rope_table(mrope.rope, 2 * len(mrope.axes))
            first = scope.positions - step_tokens
            self.vision = replace(self.vision, mrope=mrope, cos_sin=table, first_spare=first)

    @property
    def capacity(self) -> ImageCapacity | None:
        """The size of the features' cache, and a tower's work in tokens of the text model."""
        if not self.vision:
            return None
        tower, text, cell = self.vision.tower, self._decoder, self.vision.tower.config.merge**2
        hidden = text.hidden_size
        token = text.num_hidden_layers * hidden * (4 * hidden + 3 * text.intermediate_size)
        full = sum(not layer.windowed for layer in tower.layers)
        return ImageCapacity(
            tokens=max(self._largest_tile, _CACHED_TOKENS),
            token_cost=cell * len(tower.layers) * tower.work(0) / token,
            pair_cost=cell**2 * full * (tower.work(1) - tower.work(0)) / token,
            bidirectional=bool(self._bidirectional_layers()),
            mrope=self.vision.mrope is not None,
        )

    @property
    def working_bytes(self) -> int:
        """The memory to leave free for cached features, and for the largest encoding.

        Only on a GPU do the KV caches take all that there is.
        """
        if not (self.vision and self.capacity and self.vision.tower.ops.name == "cuda"):
            return 0
        tower = self.vision.tower
        patches = self._largest_tile * tower.config.merge**2
        values = self.capacity.tokens * self.vision.width + 4 * patches * tower.config.hidden_size
        return values * tower.ops.activation_dtype.itemsize

    @property
    def _decoder(self) -> DecoderConfig:
        assert isinstance(self._text, DecoderConfig)
        return self._text

    @property
    def _largest_tile(self) -> int:
        assert self._config
        return min(self._config.most_tokens, self._wanted.context)

    def _bidirectional_layers(self) -> list[AttentionShape]:
        mixers = (spec.mixer for spec in self._decoder.layers)
        return [it for it in mixers if isinstance(it, AttentionShape) and it.bidirectional_images]

    def _mrope(self, config: VisionConfig) -> MultiRope | None:
        if not config.mrope_section:
            return None
        rope, width = self._decoder.rope, self._decoder.attention.rotary_dim
        return MultiRope.of(rope, width, config.mrope_section, config.mrope_interleaved)

    def _check(self, config: VisionConfig, settings: EngineSettings) -> None:
        """Raise `CheckpointError` if images cannot run with this text model and these flags."""
        self._mrope(config)
        layers, tokens = self._bidirectional_layers(), config.most_tokens
        refusals = {
            "images do not run with two_batch_overlap": settings.two_batch_overlap,
            "images do not run with attention_backend flashinfer": (
                settings.attention_backend == "flashinfer"
            ),
            f"its images need max_num_batched_tokens of at least {tokens}": (
                layers and self._wanted.step_tokens < tokens
            ),
            f"an image of {tokens} tokens is longer than its sliding_window": any(
                (layer.window or tokens) < tokens for layer in layers
            ),
        }
        for reason, applies in refusals.items():
            if applies:
                raise CheckpointError(reason)

    def _give_up(self, error: ValueError) -> None:
        self.refusal += f": {error}"
        logger.warning("%s", self.refusal)
