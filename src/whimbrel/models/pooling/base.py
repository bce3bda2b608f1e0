"""What all models that embed or score share."""

import re
from abc import abstractmethod
from functools import partial
from typing import ClassVar

from whimbrel.checkpoint.sentence_files import Mode, Pipeline
from whimbrel.layers.pooling import FUNCTIONS, HostLayer, Pooler, linear
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Model, ModelConfig, Size, Tap
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class PoolingModel(Model):
    """A transformer with no LM head. Its `pooler` makes one vector of each text's states."""

    pooler: Pooler

    @abstractmethod
    def states(self, batch: Batch, token_types: Tensor) -> Tensor:
        """Return the states `[outputs, hidden]` of the output rows. Types are int32 `[tokens]`."""

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        raise NotImplementedError("a pooling model is run through `states`")

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("a pooling model has no LM head")


class PoolingConfig(ModelConfig, frozen=True, kw_only=True):
    """The keys that these families share, with the pipeline from sentence-transformers' files."""

    pools: ClassVar[bool] = True
    is_causal: ClassVar[bool] = False
    renames: ClassVar[dict[str, str]] = {}  # patterns in stored tensor names, applied in order

    sentence_pipeline: Pipeline
    hidden_size: Size
    id2label: dict[str, str] | None = None

    def __post_init__(self) -> None:
        pipeline, labels = self.sentence_pipeline, len(self.id2label or "01")
        if not pipeline.modes and labels != 1:
            raise ValueError(f"a cross-encoder has one label, but this classifier has {labels}")
        width = self.hidden_size * len(pipeline.modes)
        for dense in pipeline.dense:
            if dense.in_features != width:
                raise ValueError(f"{dense.path} takes {dense.in_features} values, but gets {width}")
            width = dense.out_features
        if pipeline.is_cross_encoder and self.dimensions != 1:
            raise ValueError(f"a cross-encoder gives one score, but this one {self.dimensions}")

    @property
    def dimensions(self) -> int:
        """The length of the pooler's vectors."""
        pipeline = self.sentence_pipeline
        if pipeline.dense:
            return pipeline.dense[-1].out_features
        return self.hidden_size * len(pipeline.modes) or 1

    @property
    def positions(self) -> int:
        """The most tokens that the transformer can take."""
        raise NotImplementedError

    @property
    def context(self) -> int:
        return min(self.positions, self.sentence_pipeline.max_length or self.positions)

    @property
    def modes(self) -> tuple[Mode, ...]:
        return self.sentence_pipeline.modes or (self.head_mode,)

    @property
    def head_mode(self) -> Mode:
        """The pooling that the family's own classifier reads."""
        return "cls"

    @property
    def whole_prompts(self) -> bool:
        return not self.is_causal or self.modes != ("lasttoken",)

    @classmethod
    def tensor_name(cls, stored: str) -> str:
        for pattern, name in cls.renames.items():
            stored = re.sub(pattern, name, stored)
        return stored

    def build(self, scope: Scope) -> PoolingModel:
        raise NotImplementedError

    def load_head(self, scope: Scope) -> list[HostLayer]:
        """Load the family's own classifier, which gives one logit."""
        raise NotImplementedError

    def load_pooler(self, scope: Scope) -> Pooler:
        """Load the layers after pooling. Heads that are stored but not run are passed over."""
        pipeline = self.sentence_pipeline
        layers = [] if pipeline.modes else self.load_head(scope)
        for dense in pipeline.dense:
            read, rows = partial(scope.checkpoint.module_array, dense.path), dense.out_features
            weight = read("linear.weight", (rows, dense.in_features))
            bias = read("linear.bias", (rows,)) if dense.bias else None
            layers += [linear(weight, bias), FUNCTIONS[dense.activation_function]]
        for head in "pooler", "classifier", "score", "cls", "head", "decoder", "lm_head":
            (scope / head).skip()
        return Pooler(self.modes, layers)
