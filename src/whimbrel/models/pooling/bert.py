"""BERT, an encoder with a norm after each branch, and the families that vary it.

RoBERTa and XLM-RoBERTa count positions from after the padding token. Nomic has RoPE and SwiGLU.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.checkpoint.base import Json
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.blocks import Branch
from whimbrel.layers.encoder import BidirectionalAttention
from whimbrel.layers.linear import Linear, MlpShape, OutputProjection
from whimbrel.layers.pooling import FUNCTIONS, HostLayer, load_linear
from whimbrel.layers.post_norm import PostNorm
from whimbrel.layers.rope import Rope, read_rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.layers.vocabulary import pack_vocabulary
from whimbrel.models.base import Count, Size
from whimbrel.models.options import Options
from whimbrel.models.pooling.base import PoolingModel
from whimbrel.models.pooling.encoder import EncoderConfig
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class BertConfig(EncoderConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Options] = {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }
    renames: ClassVar[dict[str, str]] = {
        r"^(bert|roberta)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^encoder\.layer\.": "layers.",
        r"attention\.self\.([qkv])[a-z]+\.": r"attn.\1_proj.",
        r"attention\.output\.dense": "attn.out_proj",
        r"attention\.output\.LayerNorm": "norm1",
        r"intermediate\.dense": "mlp.up_proj",
        r"output\.dense": "mlp.down_proj",
        r"output\.LayerNorm": "norm2",
    }
    head_names: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")
    has_outliers: ClassVar[bool] = True  # of the kind that `PostNorm.smooth` evens out

    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: float = 1e-12

    @property
    def positions(self) -> int:
        return self.max_position_embeddings

    @property
    def attention(self) -> AttentionShape:
        return replace(super().attention, qkv_bias=True, output_bias=True)

    def build(self, scope: Scope) -> PoolingModel:
        return Bert(self, scope)

    def load_mlp(self, layer: Scope) -> Branch:
        ops, hidden, inner = layer.ops, self.hidden_size, self.intermediate_size
        up = Linear(layer / "mlp.up_proj", inner, hidden, bias=True)
        down = OutputProjection(layer / "mlp.down_proj", hidden, inner, slice(0, inner), bias=True)
        return lambda x, _: down(ops.activation.gelu(up(x)))

    def load_head(self, scope: Scope) -> list[HostLayer]:
        (first, last), hidden = self.head_names, self.hidden_size
        dense = load_linear(scope / first, hidden, hidden)
        return [dense, FUNCTIONS["Tanh"], load_linear(scope / last, 1, hidden)]


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    head_names: ClassVar[tuple[str, str]] = ("classifier.dense", "classifier.out_proj")

    pad_token_id: Count = 1

    @property
    def positions(self) -> int:
        return max(self.max_position_embeddings - self.pad_token_id - 1, 1)


class NomicBertConfig(BertConfig, frozen=True, kw_only=True):
    """Nomic's checkpoints have GPT-2's keys, and those saved by transformers have BERT's."""

    aliases: ClassVar[dict[str, str]] = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
        "max_trained_positions": "max_position_embeddings",
    }
    fixed: ClassVar[Options] = {
        **dict.fromkeys(("prenorm", "causal", "parallel_block", "use_rms_norm"), (False,)),
        "activation_function": ("swiglu",),
        "rotary_emb_fraction": (1,),
        "rotary_emb_interleaved": (False,),
        "rotary_emb_scale_base": (),
        "moe_every_n_layers": (0,),
    }
    renames: ClassVar[dict[str, str]] = {
        r"^(bert|nomic_bert)\.": "",
        r"^encoder\.": "",
        r"^emb_ln": "embeddings.LayerNorm",
        r"\.Wqkv": ".qkv_proj",
        r"\.fc11": ".up_proj",
        r"\.fc12": ".gate_proj",
        r"\.fc2": ".down_proj",
    }
    has_outliers: ClassVar[bool] = False

    max_position_embeddings: Size = 2048
    hidden_act: Literal["silu"] = "silu"
    rope: Rope

    @classmethod
    def derive(cls, config: Json) -> Json:
        # Dynamic scaling begins past the trained positions, which are our limit.
        match config.get("rope_parameters"):
            case {"rope_type": "dynamic", "rope_theta": theta}:
                config = config | {"rope_parameters": {"rope_theta": theta}}
        return {"rope": read_rope(config, 1000.0, 2048)}

    @property
    def attention(self) -> AttentionShape:
        plain = super().attention
        return replace(plain, rope=self.rope, fused_qkv=True, qkv_bias=False, output_bias=False)

    def load_mlp(self, layer: Scope) -> Branch:
        return MlpShape(hidden=self.hidden_size, inner=self.intermediate_size).build(layer)


class Bert(PoolingModel):
    def __init__(self, config: BertConfig, scope: Scope) -> None:
        self._ops, hidden, embeddings = scope.ops, config.hidden_size, scope / "embeddings"
        kind = NormKind(config.layer_norm_eps, centered=True, biased=True)

        def table(name: str, rows: int, used: slice | list[int]) -> Tensor:
            values = (embeddings / name).matrix(rows, hidden).dequantize()[used]
            return scope.ops.upload(values.astype(scope.ops.activation_dtype))

        words = (embeddings / "word_embeddings").matrix(config.vocab_size, hidden)
        self._words = pack_vocabulary(scope, words)
        types = config.type_vocab_size  # with one, both texts of a pair have it
        self._types = table("token_type_embeddings", types, [0, min(types - 1, 1)])
        self._positions = None
        if not config.attention.rope:
            rows = config.max_position_embeddings
            self._positions = table("position_embeddings", rows, slice(-config.positions, None))
        (embeddings / "position_ids").skip()
        self._norm = norm = PostNorm(embeddings / "LayerNorm", hidden, kind)

        smooths = scope.quantization == "int8" and not scope.checkpoint.is_quantized

        def after(norm: PostNorm, layer: Scope, reader: str, rows: int) -> Scope:
            if smooths and config.has_outliers:
                return norm.smooth(layer, (layer / reader).matrix(rows, hidden, bias=True))
            return layer

        cache, self._layers = config.declare_cache(scope), []
        for index in range(config.num_hidden_layers):
            layer = scope / "layers" / index
            own = after(norm, layer, "attn.v_proj", hidden) / "attn"
            attention = BidirectionalAttention(own, config.attention, norm.norm, cache)
            middle, norm = (PostNorm(layer / name, hidden, kind) for name in ("norm1", "norm2"))
            mlp = config.load_mlp(after(middle, layer, "mlp.up_proj", config.intermediate_size))
            self._layers.append((attention, middle, mlp, norm))
        self.pooler = config.load_pooler(scope)

    def states(self, batch: Batch, token_types: Tensor) -> Tensor:
        ops, take = self._ops, self._ops.tensor.take_rows
        residual = ops.linear.embed(batch.tokens, self._words)
        if self._positions is not None:
            ops.tensor.add(take(self._positions, batch.positions), residual)
        x, residual = self._norm(take(self._types, token_types), residual)
        for layer in self._layers:
            attention, middle, mlp, last = layer
            x = attention(x, batch)
            if layer is self._layers[-1] and batch.output_rows is not None:
                x, residual = take(x, batch.output_rows), take(residual, batch.output_rows)
            x, residual = middle(x, residual)
            x, residual = last(mlp(x, batch), residual)
        return residual
