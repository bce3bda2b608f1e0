"""Whisper: an encoder of 30 seconds of sound, and a decoder that attends to its output."""

from typing import ClassVar, Literal

import numpy as np

from whimbrel.layers.attention import Attention, AttentionShape
from whimbrel.layers.blocks import Branch
from whimbrel.layers.encoder import CrossAttention, EncoderAttention, pack_convolution
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.layers.vocabulary import Vocabulary
from whimbrel.models.base import Model, ModelConfig, Size, Tap
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array, Tensor

_NORM = NormKind(1e-5, centered=True, biased=True)
_KERNEL_SIZE = 3  # of each convolution

Stack = list[tuple[Norm, Branch]]


class WhisperConfig(ModelConfig, frozen=True, kw_only=True):
    has_encoder: ClassVar[bool] = True

    num_mel_bins: Size = 80
    d_model: Size
    encoder_layers: Size
    encoder_attention_heads: Size
    encoder_ffn_dim: Size
    decoder_layers: Size
    decoder_attention_heads: Size
    decoder_ffn_dim: Size
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    activation_function: Literal["gelu"] = "gelu"

    def build(self, scope: Scope) -> Model:
        return Whisper(self, scope)

    @property
    def context(self) -> int:
        return self.max_target_positions

    def attention(self, heads: int) -> AttentionShape:
        size = self.d_model // heads
        return AttentionShape(
            hidden=self.d_model,
            heads=heads,
            kv_heads=heads,
            head_dim=size,
            scale=size**-0.5,
            rope=None,
        )


class Encoder:
    """Whisper's audio encoder: two convolutions, then bidirectional transformer layers."""

    def __init__(self, config: WhisperConfig, scope: Scope) -> None:
        ops, hidden, length = scope.ops, config.d_model, config.max_source_positions
        self._ops, self._bins = ops, config.num_mel_bins
        self._first = pack_convolution(scope / "conv1", hidden, config.num_mel_bins, _KERNEL_SIZE)
        self._second = pack_convolution(scope / "conv2", hidden, hidden, _KERNEL_SIZE)
        self._positions = ops.linear.pack([(scope / "embed_positions").matrix(length, hidden)])
        # A convolution is a product over neighbouring rows. Row 0 is the padding before the first.
        self._neighbours = ops.upload(
            (2 * np.arange(length)[:, None] + np.arange(_KERNEL_SIZE)).ravel().astype(np.int32)
        )
        self._padding_mask = ops.upload((np.arange(2 * length + 1) > 0).astype(np.float32)[:, None])

        attention = EncoderAttention(ops, config.attention(config.encoder_attention_heads), length)
        self._batch = attention.batch
        self._stack: Stack = []
        for index in range(config.encoder_layers):
            layer = scope / "layers" / index
            norm = (layer / "self_attn_layer_norm").norm(hidden, _NORM)
            self._stack.append((norm, attention.load(layer / "self_attn", norm)))
            self._stack.append(_mlp(layer, hidden, config.encoder_ffn_dim))
        self.norm = (scope / "layer_norm").norm(hidden, _NORM)

    def __call__(self, features: Array) -> Tensor:
        """Encode flattened log-mel frames `[frames · mel_bins]` → `[frames / 2, hidden]`."""
        ops, batch = self._ops, self._batch
        frames = np.pad(features.reshape(-1, self._bins), ((2, 1), (0, 0)))
        windows = np.concatenate([frames[:-2], frames[1:-1], frames[2:]], axis=1)
        x = ops.linear.linear(ops.upload(windows.astype(ops.activation_dtype)), self._first)
        x = ops.tensor.take_rows(
            ops.tensor.scale_rows(ops.activation.gelu(x), self._padding_mask), self._neighbours
        )
        x = ops.activation.gelu(
            ops.linear.linear(ops.view(x, (x.shape[0] // _KERNEL_SIZE, -1)), self._second)
        )
        positions = ops.linear.embed(batch.positions, self._positions)
        return _run(ops, self._stack, self.norm, x, positions, batch)


class Whisper(Model):
    """Whisper's decoder, and the encoder that fills its cross-attention caches."""

    def __init__(self, config: WhisperConfig, scope: Scope) -> None:
        self._ops, decoder, hidden = scope.ops, scope / "model.decoder", config.d_model
        self.encoder_input_bytes = 4 * 2 * config.max_source_positions * config.num_mel_bins
        self._encoder = Encoder(config, scope / "model.encoder")
        self._vocabulary = Vocabulary(
            decoder / "embed_tokens", scope / "proj_out", config.vocab_size, hidden, tied=True
        )
        positions = (decoder / "embed_positions").matrix(config.max_target_positions, hidden)
        self._positions = scope.ops.linear.pack([positions])
        shape = config.attention(config.decoder_attention_heads)
        self._stack: Stack = []
        self._cross_attentions: list[CrossAttention] = []
        for index in range(config.decoder_layers):
            layer = decoder / "layers" / index
            norm = (layer / "self_attn_layer_norm").norm(hidden, _NORM)
            source = self._encoder.norm, config.max_source_positions
            self._cross_attentions.append(CrossAttention(layer / "encoder_attn", shape, *source))
            cross_norm = (layer / "encoder_attn_layer_norm").norm(hidden, _NORM)
            self._stack += [
                (norm, Attention(layer / "self_attn", shape, norm)),
                (cross_norm, self._cross_attentions[-1]),
                _mlp(layer, hidden, config.decoder_ffn_dim),
            ]
        self._norm = (decoder / "layer_norm").norm(hidden, _NORM)

    def encode(self, encoder_input: Array, batch: Batch) -> None:
        encoded = self._encoder(encoder_input)
        for attention in self._cross_attentions:
            attention.write(encoded, batch)

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        ops = self._ops
        x = self._vocabulary.embed(batch.tokens)
        positions = ops.linear.embed(batch.positions, self._positions)
        x = _run(ops, self._stack, self._norm, x, positions, batch)
        return x if batch.output_rows is None else ops.tensor.take_rows(x, batch.output_rows)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden)


def _run(
    ops: Backend, stack: Stack, last: Norm, x: Tensor, residual: Tensor, batch: Batch
) -> Tensor:
    """Run pre-norm branches on `x + residual`, both `[tokens, hidden]`, then the `last` norm."""
    for norm, branch in stack:
        x = branch(ops.norm.add_rms_norm(x, residual, norm), batch)
    return ops.norm.add_rms_norm(x, residual, last)


def _mlp(layer: Scope, hidden: int, inner: int) -> tuple[Norm, Branch]:
    ops = layer.ops
    up, down = Linear(layer / "fc1", inner, hidden), Linear(layer / "fc2", hidden, inner)
    norm = (layer / "final_layer_norm").norm(hidden, _NORM)
    return norm, lambda x, _: down(ops.activation.gelu(up(x)))
