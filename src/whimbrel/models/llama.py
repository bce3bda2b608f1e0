"""Llama: pre-norm blocks of grouped-query attention and a gated MLP.

Its relatives subclass `LlamaConfig`, and `Llama` where a part of their blocks differs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

from whimbrel.checkpoint.base import Json
from whimbrel.layers.attention import Attention, AttentionShape
from whimbrel.layers.linear import GatedMlp
from whimbrel.layers.rope import Rope, read_rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.layers.vocabulary import Vocabulary
from whimbrel.models.base import Model, ModelConfig, Size, Tap
from whimbrel.ops.activation import SILU
from whimbrel.ops.attention import Variant
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor

Branch = Callable[[Tensor, Batch], Tensor]
"""Attention or an MLP: `[tokens, hidden]` → the same."""


class Scales(NamedTuple):
    embedding: float = 1.0
    branch: float = 1.0  # of what attention and the MLP add to the residual
    logits: float = 1.0
    logit_cap: float | None = None


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 10_000.0
    default_positions: ClassVar[int] = 2048

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope: Rope

    def __post_init__(self) -> None:
        shape = self.attention(0)
        if shape.heads % shape.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.rms_norm_eps < 0:
            raise ValueError("rms_norm_eps is negative")
        if self.rope.divisors and 2 * len(self.rope.divisors) != shape.head_dim:
            raise ValueError("RoPE's divisors are not one for each pair of a head")
        if shape.head_dim % 2:
            raise ValueError(f"RoPE needs an even head_dim, not {shape.head_dim}")

    @classmethod
    def derive(cls, config: Json) -> Json:
        return {"rope": read_rope(config, cls.default_theta, cls.default_positions)}

    @property
    def context(self) -> int:
        return self.rope.context

    @property
    def scales(self) -> Scales:
        return Scales()

    @property
    def norm(self) -> NormKind:
        return NormKind(self.rms_norm_eps)

    def attention(self, layer: int) -> AttentionShape:
        head_dim = self.head_dim or max(self.hidden_size // self.num_attention_heads, 1)
        return AttentionShape(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=self.rope,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )


class WindowedConfig(LlamaConfig, frozen=True, kw_only=True):
    """For the families in which some layers, or all, see only a sliding window."""

    nullable: ClassVar[tuple[str, ...]] = ("sliding_window",)

    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types does not name every layer")
        super().__post_init__()

    def slides_by_default(self, layer: int) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == "sliding_attention"

    def attention(self, layer: int) -> AttentionShape:
        window = self.sliding_window if self.slides(layer) else None
        return replace(super().attention(layer), variant=Variant(window=window))


@dataclass(frozen=True)
class Block:
    ops: Backend
    attention_norm: Norm
    attention: Branch
    mlp_norm: Norm | None  # None if the MLP runs beside attention, on the same input
    mlp: Branch
    scale: float = 1.0

    def __call__(
        self, x: Tensor | None, residual: Tensor, batch: Batch, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.leave(self.enter(x, residual), residual, batch, rows)

    def enter(self, x: Tensor | None, residual: Tensor) -> Tensor:
        """`x` is the previous MLP's output, which is added here, together with the norm."""
        if x is None:
            return self.ops.norm.rms_norm(residual, self.attention_norm)
        return self.ops.norm.add_rms_norm(x, residual, self.attention_norm, self.scale)

    def leave(
        self, x: Tensor, residual: Tensor, batch: Batch, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Once keys are stored, only `rows` go on, if given."""
        ops, mixed = self.ops, self.attention(x, batch)
        if rows is not None:
            x, mixed, residual = (ops.tensor.take_rows(each, rows) for each in (x, mixed, residual))
        if self.mlp_norm is None:
            ops.tensor.add(mixed, residual)
        else:
            x = ops.norm.add_rms_norm(mixed, residual, self.mlp_norm, self.scale)
        return self.mlp(x, batch), residual


class Llama(Model):
    Config: ClassVar[type[LlamaConfig]] = LlamaConfig

    def __init__(self, config: LlamaConfig, scope: Scope) -> None:
        self._ops, self._scales = scope.ops, config.scales
        body = scope / "model"
        self._vocabulary = Vocabulary(
            body / "embed_tokens",
            scope / "lm_head",
            config.vocab_size,
            config.hidden_size,
            tied=config.tie_word_embeddings,
        )
        layers = range(config.num_hidden_layers)
        self._blocks = [self.load_block(config, body / "layers" / i, i) for i in layers]
        self._norm = (body / "norm").norm(config.hidden_size, config.norm)

    @classmethod
    def load_block(cls, config: Any, layer: Scope, index: int) -> Block:
        """`config` is a `Config`, here and in the next two."""
        first, second = (
            (layer / name).norm(config.hidden_size, config.norm)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        attention = cls.load_attention(config, layer, index, first)
        mlp = cls.load_mlp(config, layer, index)
        return Block(layer.ops, first, attention, second, mlp, config.scales.branch)

    @classmethod
    def load_attention(cls, config: Any, layer: Scope, index: int, input_norm: Norm) -> Branch:
        return Attention(layer / "self_attn", config.attention(index), input_norm)

    @classmethod
    def load_mlp(cls, config: Any, layer: Scope, index: int) -> Branch:
        sizes = config.hidden_size, config.intermediate_size
        return GatedMlp(layer / "mlp", *sizes, SILU, bias=config.mlp_bias)

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        x, residual = None, self.embed(batch.tokens)
        for index, block in enumerate(self._blocks):
            x = block.enter(x, residual)
            if tap:
                tap(index, residual)
            rows = batch.output_rows if block is self._blocks[-1] else None
            x, residual = block.leave(x, residual, batch, rows)
        return self._ops.norm.add_rms_norm(x, residual, self._norm, self._scales.branch)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._vocabulary.embed(tokens, self._scales.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden, self._scales.logits, self._scales.logit_cap)
