"""Gated DeltaNet beside flash-linear-attention, at Qwen3.5-35B-A3B's sizes.

pip install fla-core==0.6.2
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from gpu_figures import Figure
from gpu_kernels import normal
from gpu_reference import check

from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.probe import seconds
from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import Decay

KEY_HEADS, HEADS, DIM = 16, 32, 128


def beside_peer(work: str, peer: Callable, requests: int, tokens: int) -> tuple[float, float, int]:
    """Our seconds, those of `peer` in its faster layout, and the bytes of the requests' states."""
    ops, rows = CudaBackend("bfloat16"), requests * tokens
    q, k, v = (normal(rows, heads, DIM) for heads in (KEY_HEADS, KEY_HEADS, HEADS))
    dt, beta, state = *normal(2, rows, HEADS), normal(requests, HEADS, DIM, DIM).float()
    decay = Decay(torch.logspace(-3, 1, HEADS, device="cuda"), normal(HEADS).float())
    starts = np.arange(requests + 1)
    columns = starts * tokens, np.full(requests, 1 + tokens), starts, starts
    tables = [ops.upload(column.astype(np.int32)) for column in columns]
    batch = Batch(None, None, None, *tables, None, requests * (tokens == 1), tokens, 1 + tokens)
    pages = state.reshape(requests, 1, -1).clone()
    ours = partial(ops.recurrent.gated_delta_rule, q, k, v, dt, beta, decay, pages, batch)
    theirs = partial(
        peer,
        *(x.unflatten(0, (requests, tokens)) for x in (q, k, v)),
        g=dt.view(requests, tokens, -1),
        beta=beta.view(requests, tokens, -1),
        A_log=decay.rate.log(),
        dt_bias=decay.bias,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
    layouts = [
        partial(theirs, initial_state=state, state_v_first=True),
        partial(theirs, initial_state=state.mT.contiguous()),
    ]
    with torch.no_grad():
        outputs, final = layouts[0]()
        check(work, ours().view(rows, -1), outputs.view(rows, -1), 0.02)
        check(work, pages.view(requests, -1), final.view(requests, -1), 0.02)
        time, *others = seconds(ours, *layouts, repeats=4)
    return time, min(others), state.nbytes


def delta_rule(bandwidth: float) -> Iterator[Figure]:
    from fla.ops import gated_delta_rule as fla

    work = "delta rule, a prompt of 8192"
    ours, theirs, _ = beside_peer(work, fla.chunk_gated_delta_rule, 1, 8192)
    yield Figure(work, theirs / ours, "× fla", f"{ours * 1e6:.0f} and {theirs * 1e6:.0f} µs")
    for requests in 64, 256:
        work = f"delta rule, {requests} decodes"
        ours, theirs, size = beside_peer(work, fla.fused_recurrent_gated_delta_rule, requests, 1)
        beside = f"{ours * 1e6:.0f} µs, {theirs / ours:.2f} × fla"
        yield Figure(work, 2 * size / ours / bandwidth, "× memory", beside)
