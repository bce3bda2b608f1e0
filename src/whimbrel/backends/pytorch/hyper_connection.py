"""Hyper-connections in PyTorch."""

import torch
from torch import Tensor

from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.ops.hyper_connection import HyperConnectionOps, Mixing


class TorchHyperConnection(TorchOps, HyperConnectionOps):
    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        return x[:, None].repeat(1, count, 1)

    def read_streams(
        self, streams: Tensor, logits: Tensor, mixing: Mixing
    ) -> tuple[Tensor, Tensor]:
        wide, n, eps = streams.float(), streams.shape[1], mixing.eps
        root = (wide.square().mean(dim=(1, 2))[:, None] + mixing.norm_eps).sqrt()
        logits = logits / root * mixing.scales + mixing.bias
        gates = logits.sigmoid()
        x = ((gates[:, None, :n] + eps) @ wide)[:, 0].to(streams.dtype)
        if logits.shape[1] == n:
            return x, logits[:, :0]
        routes = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(dim=2) + eps
        for axis in ([2, 1] * mixing.iterations)[1:]:
            routes /= routes.sum(dim=axis, keepdim=True) + eps
        return x, torch.cat([2 * gates[:, n : 2 * n], routes.flatten(1)], dim=1)

    def write_streams(self, x: Tensor, streams: Tensor, routes: Tensor) -> Tensor:
        n = streams.shape[1]
        sources = torch.cat([x[:, None], streams], dim=1).float()
        return torch.bmm(routes.unflatten(1, (n + 1, n)).mT, sources).to(streams.dtype)
