"""The decoder that builds and runs a list of layer specs, and the config that lists them."""

from collections.abc import Sequence, Sized
from typing import ClassVar, Literal, NamedTuple

from whimbrel.checkpoint.base import Json
from whimbrel.layers.attention import Attention, AttentionShape
from whimbrel.layers.blocks import Block, LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.recurrent import RecurrentShape
from whimbrel.layers.rope import Rope, read_rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.layers.shared_kv import SharedKvShape
from whimbrel.layers.vocabulary import Vocabulary
from whimbrel.models.base import LayerCount, Model, ModelConfig, Size, Tap
from whimbrel.ops.batch import Batch, ImageRows
from whimbrel.ops.tensor import Tensor


class Scales(NamedTuple):
    """A model's fixed multipliers, and the soft cap on its logits."""

    embedding: float = 1.0
    branch: float = 1.0  # of each mixer's and MLP's output, as it joins the residual stream
    logits: float = 1.0
    logit_cap: float | None = None


class DecoderConfig(ModelConfig, frozen=True, kw_only=True):
    """The keys that decoder-only families share. A family adds its own, and defines `layer`."""

    default_theta: ClassVar[float] = 10_000.0  # for a config without `rope_theta`
    default_positions: ClassVar[int] = 2048  # and for one without `max_position_embeddings`
    default_rotary_factor: ClassVar[float | None] = None  # in a family that has partial RoPE

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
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
        if self.rms_norm_eps < 0:
            raise ValueError("rms_norm_eps is negative")
        for spec in self.layers:
            spec.check()

    def check_per_layer(self, **lists: Sized | None) -> None:
        """Refuse each list, named by its key, that is given but lacks an entry for some layer."""
        for key, entries in lists.items():
            if entries is not None and len(entries) < self.num_hidden_layers:
                raise ValueError(f"{key} does not name every layer")

    @classmethod
    def derive(cls, config: Json) -> Json:
        defaults = cls.default_theta, cls.default_positions, cls.default_rotary_factor
        return {"rope": read_rope(config, *defaults)}

    def layer(self, index: int) -> LayerSpec:
        """Describe one layer, usually as changes to `attention` and `mlp`."""
        raise NotImplementedError

    @property
    def layers(self) -> list[LayerSpec]:
        return [self.layer(index) for index in range(self.num_hidden_layers)]

    @property
    def attention(self) -> AttentionShape:
        """Llama's attention, at this config's sizes."""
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

    @property
    def mlp(self) -> MlpShape:
        """Llama's MLP, at this config's sizes."""
        return MlpShape(hidden=self.hidden_size, inner=self.intermediate_size, bias=self.mlp_bias)

    @property
    def norm(self) -> NormKind:
        """The kind of the blocks' norms, and of the final one."""
        return NormKind(self.rms_norm_eps)

    @property
    def scales(self) -> Scales:
        return Scales()

    @property
    def context(self) -> int:
        return self.rope.context

    @property
    def has_experts(self) -> bool:
        return any(isinstance(spec.mlp, ExpertShape) for spec in self.layers)

    @property
    def has_state(self) -> bool:
        return any(isinstance(spec.mixer, RecurrentShape) for spec in self.layers)

    def build(self, scope: Scope) -> Model:
        return Decoder(self, scope)

    def build_block(self, layer: Scope, index: int, earlier: Sequence[Block] = ()) -> Block:
        """Load layer `index` from the tensors under `layer`. Only `cache_of` needs `earlier`."""
        spec = self.layer(index)
        if spec.cache_of is not None:
            source = earlier[spec.cache_of].mixer
            assert isinstance(spec.mixer, AttentionShape) and isinstance(source, Attention)
            spec = spec._replace(mixer=SharedKvShape(spec.mixer, source))
        return spec.block(layer, spec, self.norm, self.scales.branch)


class WindowedConfig(DecoderConfig, frozen=True, kw_only=True):
    """Adds the keys of families in which some layers, or all, have a sliding window."""

    nullable: ClassVar[tuple[str, ...]] = ("sliding_window",)

    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def __post_init__(self) -> None:
        self.check_per_layer(layer_types=self.layer_types)
        super().__post_init__()

    def slides(self, index: int, *, default: bool) -> bool:
        """Whether `layer_types` gives a layer a window, or `default` if that key is absent."""
        if self.layer_types is None:
            return default
        return self.layer_types[index] == "sliding_attention"

    def window(self, index: int, *, default: bool) -> int | None:
        """A layer's window in tokens, if it `slides`."""
        return self.sliding_window if self.slides(index, default=default) else None


class Decoder(Model):
    """A decoder-only transformer: an embedding, a block for each spec, a norm and the LM head."""

    def __init__(self, config: DecoderConfig, scope: Scope) -> None:
        self._ops, self._scales = scope.ops, config.scales
        body = scope / "model"
        self._vocabulary = Vocabulary(
            body / "embed_tokens",
            # An adapter would have to be added before the cap, which the GEMM applies.
            (scope.without_adapters() if self._scales.logit_cap else scope) / "lm_head",
            config.vocab_size,
            config.hidden_size,
            tied=config.tie_word_embeddings,
        )
        self._blocks: list[Block] = []
        for index in range(config.num_hidden_layers):
            self._blocks.append(config.build_block(body / "layers" / index, index, self._blocks))
        self._norm = (body / "norm").norm(config.hidden_size, config.norm)

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        batch = batch.fresh()  # what the layers memoise holds for one pass only
        x, residual = None, self._embed_batch(batch)
        for index, block in enumerate(self._blocks):
            for image in batch.images if index else ():
                self._add_deepstack(image, index, residual)
            x = block.norm_input(x, residual)
            if tap:
                tap(index, residual)
            rows = batch.output_rows if block is self._blocks[-1] else None
            x, residual = block.run_branches(x, residual, batch, rows)
        return self._ops.norm.add_rms_norm(x, residual, self._norm, self._scales.branch)

    def embed(self, tokens: Tensor) -> Tensor:
        """Look up int32 `[tokens]` → `[tokens, hidden]`."""
        return self._vocabulary.embed(tokens, self._scales.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden, self._scales.logits, self._scales.logit_cap)

    def _embed_batch(self, batch: Batch) -> Tensor:
        """Look up the batch's tokens, and give those of images their features instead."""
        x = self.embed(batch.tokens)
        for image in batch.images:
            self._ops.tensor.put_rows(image.features[:, : x.shape[1]], x[image.rows])
        return x

    def _add_deepstack(self, image: ImageRows, layer: int, residual: Tensor) -> None:
        """Add any features that an image has for the input of `layer`."""
        start, end = layer * residual.shape[1], (layer + 1) * residual.shape[1]
        if end <= image.features.shape[1]:
            self._ops.tensor.add(image.features[:, start:end], residual[image.rows])
