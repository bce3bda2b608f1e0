"""ModernBERT: a pre-norm encoder with RoPE and GeGLU, most of whose layers attend in a window."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.sentence_files import Mode
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.blocks import Branch
from whimbrel.layers.encoder import BidirectionalAttention
from whimbrel.layers.linear import Linear
from whimbrel.layers.pooling import FUNCTIONS, HostLayer, load_layer_norm, load_linear
from whimbrel.layers.rope import Rope, read_rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.layers.vocabulary import pack_vocabulary
from whimbrel.models.base import Size
from whimbrel.models.options import Options
from whimbrel.models.pooling.base import PoolingModel
from whimbrel.models.pooling.encoder import EncoderConfig
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor

_LayerType = Literal["full_attention", "sliding_attention"]
_THETAS = {
    "full_attention": ("global_rope_theta", 160_000.0),
    "sliding_attention": ("local_rope_theta", 10_000.0),
}


class ModernBertConfig(EncoderConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Options] = {
        "hidden_activation": ("gelu",),
        "classifier_activation": ("gelu",),
        "position_embedding_type": ("absolute", "rope", "sans_pos"),  # which all mean RoPE
    }
    renames: ClassVar[dict[str, str]] = {
        r"^model\.": "",
        r"attn\.Wqkv": "attn.qkv_proj",
        r"attn\.Wo": "attn.o_proj",
    }

    norm_eps: float = 1e-5
    norm_bias: bool = False
    local_attention: Size = 128  # the width of a window, both sides together
    global_attn_every_n_layers: Size = 3
    layer_types: tuple[_LayerType, ...] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    ropes: dict[_LayerType, Rope]

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types does not name every layer")
        super().__post_init__()

    @classmethod
    def derive(cls, config: Json) -> Json:
        groups, ropes = config.get("rope_parameters") or {}, {}
        for kind, (key, theta) in _THETAS.items():
            own = groups.get(kind) if isinstance(groups, dict) else groups
            ropes[kind] = read_rope(config | {"rope_parameters": own}, config.get(key, theta), 8192)
        return {"ropes": ropes}

    @property
    def positions(self) -> int:
        return self.ropes["full_attention"].context

    @property
    def head_mode(self) -> Mode:
        return self.classifier_pooling

    def layer_attention(self, index: int) -> AttentionShape:
        shape = replace(self.attention, fused_qkv=True, rope=self.ropes["full_attention"])
        slides = bool(index % self.global_attn_every_n_layers)
        if self.layer_types[index] == "sliding_attention" if self.layer_types else slides:
            window = self.local_attention // 2 + 1
            return replace(shape, rope=self.ropes["sliding_attention"], window=window)
        return shape

    def build(self, scope: Scope) -> PoolingModel:
        return ModernBert(self, scope)

    def load_head(self, scope: Scope) -> list[HostLayer]:
        hidden = self.hidden_size
        return [
            load_linear(scope / "head.dense", hidden, hidden),
            FUNCTIONS["GELU"],
            load_layer_norm(scope / "head.norm", hidden, self.norm_eps, biased=self.norm_bias),
            load_linear(scope / "classifier", 1, hidden),
        ]


class ModernBert(PoolingModel):
    def __init__(self, config: ModernBertConfig, scope: Scope) -> None:
        self._ops, hidden, count = scope.ops, config.hidden_size, config.num_hidden_layers
        kind = NormKind(config.norm_eps, centered=True, biased=config.norm_bias)
        words = (scope / "embeddings.tok_embeddings").matrix(config.vocab_size, hidden)
        self._words = pack_vocabulary(scope, words)
        self._norm = norm = (scope / "embeddings.norm").norm(hidden, kind)

        # Each branch is listed with the norm after it, since the first has none before it.
        cache, self._layers = config.declare_cache(scope), []
        for index in range(count):
            layer = scope / "layers" / index
            attention = BidirectionalAttention(
                layer / "attn", config.layer_attention(index), norm, cache
            )
            middle = (layer / "mlp_norm").norm(hidden, kind)
            following = f"layers.{index + 1}.attn_norm" if index + 1 < count else "final_norm"
            norm = (scope / following).norm(hidden, kind)
            mlp = _geglu(layer / "mlp", hidden, config.intermediate_size)
            self._layers.append((attention, middle, mlp, norm))
        self.pooler = config.load_pooler(scope)

    def states(self, batch: Batch, token_types: Tensor) -> Tensor:
        ops, rows = self._ops, batch.output_rows
        x = residual = ops.norm.rms_norm(ops.linear.embed(batch.tokens, self._words), self._norm)
        for attention, middle, mlp, following in self._layers:
            x = ops.norm.add_rms_norm(attention(x, batch), residual, middle)
            x = ops.norm.add_rms_norm(mlp(x, batch), residual, following)
        return x if rows is None else ops.tensor.take_rows(x, rows)


def _geglu(scope: Scope, hidden: int, inner: int) -> Branch:
    """An MLP gated by the exact GELU, which the fused activations only approximate."""
    gate_up, down = Linear(scope / "Wi", 2 * inner, hidden), Linear(scope / "Wo", hidden, inner)
    ops = scope.ops.activation

    def mlp(x: Tensor, batch: Batch) -> Tensor:
        both = gate_up(x)
        return down(ops.multiply(ops.gelu(both[:, :inner]), both[:, inner:]))

    return mlp
