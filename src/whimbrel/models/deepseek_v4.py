"""DeepSeek-V4: compressed attention, several residual streams, and experts chosen by token id."""

import re
from dataclasses import replace
from typing import ClassVar, Literal

import msgspec
import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.blocks import Branch
from whimbrel.layers.compressed import CompressedAttention, CompressedShape
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.indexer import IndexerShape
from whimbrel.layers.rope import Positive, Rope, read_rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.layers.vocabulary import Vocabulary
from whimbrel.models.base import Count, Model, ModelConfig, Size, Tap
from whimbrel.models.options import Options
from whimbrel.ops.activation import Activation
from whimbrel.ops.batch import Batch
from whimbrel.ops.hyper_connection import Mixing
from whimbrel.ops.moe import Routing, Scoring
from whimbrel.ops.tensor import Tensor

_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
# From the published names, with or without "model.", to those of transformers' modules.
_RENAMES = [
    (r"^(model\.)?(?!lm_head|head\.)", "model."),
    (r"^head\.", "lm_head."),
    (r"\.embed\.", ".embed_tokens."),
    (r"\.hc_head_", ".hc_head.hc_"),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attn_sink$", ".sinks"),
    (r"attn\.indexer\.(compressor\.)?", "attn.compressor.indexer."),
    (r"indexer\.weights_proj\.", "indexer.scorer.weights_proj."),
    (r"(attn|compressor|indexer)\.norm\.", r"\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.ape$", ".position_bias"),
    (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"shared_experts\.w1\.", "shared_experts.gate_proj."),
    (r"shared_experts\.w2\.", "shared_experts.down_proj."),
    (r"shared_experts\.w3\.", "shared_experts.up_proj."),
]


class DeepseekV4Config(ModelConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Options] = {
        "hidden_act": ("silu",),
        "n_shared_experts": (1,),
        "num_key_value_heads": (1,),
        "rope_interleave": (True,),
        "topk_method": ("noaux_tc",),
    }
    compresses_cache: ClassVar[bool] = True

    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    head_dim: Size = 512
    qk_rope_head_dim: Size | None = None
    partial_rotary_factor: Positive = 64 / 512
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    sliding_window: Size = 128
    compress_ratios: tuple[Literal[0, 4, 128], ...] = ()
    layer_types: tuple[str, ...] = ()
    compress_rates: dict[str, int] = {}  # noqa: RUF012 (msgspec copies it)
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512
    window_rope: Rope
    compressed_rope: Rope

    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    num_experts_per_tok: Size = 6
    scoring_func: Scoring = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    swiglu_limit: Positive = 10.0
    num_hash_layers: Count = 3
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] = ()

    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if (
            not _RATIOS.keys() >= set(self.layer_types)
            or self.compress_rates.items() - _RATIOS.items()
        ):
            raise ValueError("only windowed layers, and those that compress by 4 or 128, are known")
        if len(self.layer_types or self.compress_ratios) < self.num_hidden_layers:
            raise ValueError("compress_ratios does not name every layer")
        if 0 < len(self.mlp_layer_types) < self.num_hidden_layers:
            raise ValueError("mlp_layer_types does not name every layer")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads is not a multiple of o_groups")
        if (rotary := self.attention(0).rope_dim) % 2 or rotary > self.index_head_dim:
            raise ValueError(f"RoPE cannot rotate {rotary} values of a head")
        self.experts.check()

    @classmethod
    def derive(cls, config: Json) -> Json:
        given = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if not isinstance(given, dict):
            raise CheckpointError("config.json: rope_parameters must be an object")
        theta = {"rope_theta": config.get("compress_rope_theta") or 160_000.0}
        main, compress = given.get("main", {}), given.get("compress") or given | theta

        def read(group: Json) -> Rope:
            whole = {"rope_parameters": group | {"partial_rotary_factor": 1}, "rope_scaling": None}
            rope = read_rope(config | whole, 10_000.0, 1_048_576)
            return msgspec.structs.replace(rope, attention_factor=rope.attention_factor or 1.0)

        return {"window_rope": read(main), "compressed_rope": read(compress)}

    @staticmethod
    def tensor_name(stored: str) -> str:
        for pattern, replacement in _RENAMES:
            stored = re.sub(pattern, replacement, stored, count=1)
        return stored

    def build(self, scope: Scope) -> Model:
        return DeepseekV4(self, scope)

    @property
    def context(self) -> int:
        return self.compressed_rope.context

    @property
    def has_experts(self) -> bool:
        return True

    def attention(self, layer: int) -> CompressedShape:
        ratio = (
            _RATIOS[self.layer_types[layer]] if self.layer_types else self.compress_ratios[layer]
        )
        indexer = IndexerShape(
            hidden=self.hidden_size,
            q_lora_rank=self.q_lora_rank,
            heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            top_k=self.index_topk,
            interleaved=True,
            ratio=ratio,
        )
        return CompressedShape(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            head_dim=self.head_dim,
            rope_dim=self.qk_rope_head_dim or int(self.head_dim * self.partial_rotary_factor),
            q_lora_rank=self.q_lora_rank,
            groups=self.o_groups,
            o_lora_rank=self.o_lora_rank,
            window=self.sliding_window,
            ratio=ratio,
            rope=self.compressed_rope if ratio else self.window_rope,
            norm=NormKind(self.rms_norm_eps),
            indexer=indexer if ratio == 4 else None,
        )

    @property
    def experts(self) -> ExpertShape:
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.n_routed_experts,
            routing=Routing(
                self.num_experts_per_tok, True, self.scoring_func, self.routed_scaling_factor
            ),
            activation=Activation(limit=self.swiglu_limit),
            shared_inner=self.moe_intermediate_size,
        )

    def routes_by_hash(self, layer: int) -> bool:
        """Whether a layer looks its experts up by token id, in place of scoring them."""
        types = self.mlp_layer_types
        return types[layer] == "hash_moe" if types else layer < self.num_hash_layers


class HyperConnection:
    """Mixes the residual streams `[tokens, streams, hidden]` into one input for a branch.

    If it `writes`, it also returns the weights by which the branch's output rejoins the streams.
    """

    def __init__(
        self, config: DeepseekV4Config, scope: Scope, prefix: str, *, writes: bool
    ) -> None:
        ops, n = scope.ops, config.hc_mult
        sizes = [n, n, n * n] if writes else [n]
        self._ops, rows = ops, sum(sizes)
        self._weight = ops.linear.pack(
            [(scope / f"{prefix}fn").matrix(rows, n * config.hidden_size)]
        )
        scales = np.repeat((scope / f"{prefix}scale").array(len(sizes)), sizes)
        tables = ops.upload(scales), ops.upload((scope / f"{prefix}base").array(rows))
        self._mixing = Mixing(*tables, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters)

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the branch's input `[tokens, hidden]`, and the weights for `write_streams`."""
        tokens, n, hidden = streams.shape
        logits = self._ops.linear.logits(
            self._ops.view(streams, (tokens, n * hidden)), self._weight
        )
        return self._ops.hyper_connection.read_streams(streams, logits, self._mixing)


class DeepseekV4(Model):
    """A decoder with its own loop, since hyper-connections replace the residual additions."""

    def __init__(self, config: DeepseekV4Config, scope: Scope) -> None:
        self._ops, self._streams = scope.ops, config.hc_mult
        body, hidden, kind = scope / "model", config.hidden_size, NormKind(config.rms_norm_eps)
        self._vocabulary = Vocabulary(
            body / "embed_tokens",
            scope / "lm_head",
            config.vocab_size,
            hidden,
            tied=config.tie_word_embeddings,
        )
        self._branches = []
        for index in range(config.num_hidden_layers):
            layer = body / "layers" / index
            attention = CompressedAttention(layer / "self_attn", config.attention(index))
            branches: list[tuple[str, str, Branch]] = [
                ("attn_hc", "input_layernorm", attention),
                ("ffn_hc", "post_attention_layernorm", _load_experts(config, layer, index)),
            ]
            for name, norm, branch in branches:
                connection = HyperConnection(config, layer / name, "", writes=True)
                self._branches.append((connection, (layer / norm).norm(hidden, kind), branch))
        self._gather = HyperConnection(config, body / "hc_head", "hc_", writes=False)
        self._norm = (body / "norm").norm(hidden, kind)

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        ops, hyper = self._ops, self._ops.hyper_connection
        batch = batch.fresh()
        streams = hyper.spread_streams(self._vocabulary.embed(batch.tokens), self._streams)
        for connection, norm, branch in self._branches:
            x, routes = connection(streams)
            streams = hyper.write_streams(
                branch(ops.norm.rms_norm(x, norm), batch), streams, routes
            )
        x, _ = self._gather(streams)
        rows = batch.output_rows
        return ops.norm.rms_norm(x if rows is None else ops.tensor.take_rows(x, rows), self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden)


def _load_experts(config: DeepseekV4Config, layer: Scope, index: int) -> Branch:
    shape, gate = config.experts, layer / "mlp.gate"
    if not config.routes_by_hash(index):
        return replace(shape, correction_bias=True).build(layer)
    name = (gate / "tid2eid").name
    table = layer.checkpoint.ids(name, (config.vocab_size, shape.routing.top_k))
    if table.min() < 0 or table.max() >= shape.num_experts:
        raise CheckpointError(f"tensor {name} names an expert outside the {shape.num_experts}")
    (gate / "e_score_correction_bias").skip()  # it only ranks experts, and the table does that
    routing = replace(shape.routing, table=layer.ops.upload(table.astype(np.int32)))
    return replace(shape, routing=routing).build(layer)
