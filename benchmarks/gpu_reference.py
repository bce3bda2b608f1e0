"""What the GPU benchmarks check their results against: plain PyTorch in float32."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from whimbrel.backends.pytorch.arrays import to_device
from whimbrel.backends.pytorch.rounding import quantize
from whimbrel.checkpoint import open_checkpoint
from whimbrel.frontend.results import RequestOutput

# For the mean difference of logprobs. A model that computes something else is off by 2 or more.
_LOGPROB_TOLERANCE = 0.5
_FP8_LOGPROB_TOLERANCE = 1.3  # inputs and keys are rounded too, which 32 random layers amplify


class WrongResult(Exception):
    pass


def check(work: str, actual: Tensor, expected: Tensor, tolerance: float = 0.01) -> None:
    """Raises `WrongResult` unless the relative error of every row is within `tolerance`."""
    difference = actual.float() - expected.float()
    error = (difference.norm(dim=-1) / expected.float().norm(dim=-1)).max().item()
    if not error <= tolerance:
        raise WrongResult(f"{work}: the result is wrong, with a relative error of {error:.3g}")


def swiglu(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, dim=-1)
    return silu(gate) * up


class DummyModel:
    """Llama or Qwen3-MoE on dummy weights, which visit the GPU one matrix at a time."""

    def __init__(self, folder: str, quantization: str | None) -> None:
        self._checkpoint, self._quantization = open_checkpoint(folder, "dummy"), quantization
        self._config = self._checkpoint.config

    def check(self, work: str, results: Sequence[RequestOutput]) -> float:
        """Raises `WrongResult` unless the logprobs in `results` are right. Returns their error."""
        texts = [each.prompt_token_ids + each.outputs[0].token_ids for each in results]
        c, states = self._config, self._hidden_states(texts)
        name = "model.embed_tokens" if c.get("tie_word_embeddings") else "lm_head"
        head, errors = self._vocabulary(name), []
        for result, hidden in zip(results, states, strict=True):
            rows = (hidden[len(result.prompt_token_ids) - 1 : -1] @ head.T).log_softmax(-1).cpu()
            for row, ours in zip(rows, result.outputs[0].logprobs, strict=True):
                errors += [abs(row[token].item() - each.logprob) for token, each in ours.items()]
        tolerance = _FP8_LOGPROB_TOLERANCE if self._quantization == "fp8" else _LOGPROB_TOLERANCE
        if not (error := statistics.mean(errors)) <= tolerance:
            raise WrongResult(f"{work}: the result is wrong, with logprobs off by {error:.3g}")
        return error

    def _hidden_states(self, texts: list[list[int]]) -> Sequence[Tensor]:
        """For each text, `[tokens, hidden]` after the last norm."""
        c, lengths = self._config, [len(text) for text in texts]
        x = self._vocabulary("model.embed_tokens")[[token for text in texts for token in text]]
        for layer in range(c["num_hidden_layers"]):
            x = x + self._attention(f"model.layers.{layer}.self_attn", self._norm(x), lengths)
            name, normed = f"model.layers.{layer}.mlp", self._norm(x)
            if "num_experts" in c:
                x = x + self._experts(name, normed)
            else:
                x = x + self._mlp(name, normed, c["intermediate_size"])
        return self._norm(x).split(lengths)

    def _attention(self, name: str, x: Tensor, lengths: list[int]) -> Tensor:
        c, dim = self._config, self._config["head_dim"]
        counts = c["num_attention_heads"], c["num_key_value_heads"], c["num_key_value_heads"]
        q, k, v = (
            self._linear(f"{name}.{part}_proj", x, heads * dim).unflatten(1, (heads, dim))
            for part, heads in zip("qkv", counts, strict=True)
        )
        if c["model_type"] == "qwen3_moe":
            q, k = self._norm(q), self._norm(k)
        positions = torch.cat([torch.arange(length) for length in lengths])
        angles = positions[:, None, None] * c["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        cos, sin = angles.cos().cuda(), angles.sin().cuda()
        halves = q.chunk(2, -1), k.chunk(2, -1)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)
        mixed = [
            scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True)
            for each in zip(*(t.transpose(0, 1).split(lengths, 1) for t in (q, k, v)), strict=True)
        ]
        return self._linear(
            f"{name}.o_proj", torch.cat(mixed, 1).transpose(0, 1).flatten(1), x.shape[1]
        )

    def _mlp(self, name: str, x: Tensor, inner: int) -> Tensor:
        gate, up = (self._linear(f"{name}.{part}_proj", x, inner) for part in ("gate", "up"))
        return self._linear(f"{name}.down_proj", silu(gate) * up, x.shape[1])

    def _experts(self, name: str, x: Tensor) -> Tensor:
        """A dummy checkpoint has every name, so these are the first that the loader asks for."""
        c, total = self._config, torch.zeros_like(x)
        logits = x @ self._matrix(f"{name}.gate", c["num_experts"], x.shape[1], None).T
        best, ids = logits.topk(c["num_experts_per_tok"])
        weights = torch.zeros_like(logits).scatter(1, ids, best.softmax(-1))
        for expert in ids.unique().tolist():
            both = self._linear(f"{name}.input_linear.{expert}", x, 2 * c["moe_intermediate_size"])
            y = self._linear(f"{name}.output_linear.{expert}", swiglu(both), x.shape[1])
            total += weights[:, expert, None] * y
        return total

    def _norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], eps=1e-6)  # dummy gains are ones

    def _linear(self, name: str, x: Tensor, rows: int) -> Tensor:
        return x @ self._matrix(name, rows, x.shape[1], self._quantization).T

    def _vocabulary(self, name: str) -> Tensor:
        scheme = "int8" if self._quantization == "int4" else self._quantization
        return self._matrix(name, self._config["vocab_size"], self._config["hidden_size"], scheme)

    def _matrix(self, name: str, rows: int, columns: int, scheme: str | None) -> Tensor:
        values = to_device(
            self._checkpoint.matrix(name, rows, columns).values, torch.device("cuda")
        )
        if scheme is None:
            return values.float()
        stored = quantize(values, scheme)
        codes = stored.codes.view(torch.float8_e4m3fn) if scheme == "fp8" else stored.codes
        zeros = stored.zeros if isinstance(stored.zeros, int) else stored.zeros[..., None]
        groups = codes.float().unflatten(1, (-1, stored.group))
        return ((groups - zeros) * stored.scales[..., None]).flatten(1)
