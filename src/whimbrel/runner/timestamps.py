"""The one timestamp rule of Whisper's that depends on the logits.

The chance of a pause is spread over many neighbouring timestamps, so each alone loses to a word.
When all of them together are likelier than any other token, the next token must be one of them.
"""

from collections.abc import Mapping
from itertools import compress

import numpy as np

from whimbrel.core.step import StepPlan
from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Array, Tensor


def timestamp_masks(
    ops: Backend, plan: StepPlan, masks: Mapping[int, Array], logits: Tensor
) -> dict[int, Array]:
    """Narrower masks, by request id, for the requests that must now sample a timestamp.

    `logits` is `[samples, vocab]`. It is read, and so waited for, only for Whisper's requests.
    """
    requests = list(compress(plan.requests, plan.chunks.samples)) if masks else []
    rules = [each.mask_schedule[-1].timestamps if each.mask_schedule else None for each in requests]
    if not any(rules):
        return {}
    narrower = {}
    rows = ops.read(logits[: len(requests)])()
    for request, own, row in zip(requests, rules, rows, strict=True):
        if own is None:
            continue
        flags = np.unpackbits(masks[request.id].view(np.uint8), bitorder="little")
        scores = np.where(flags[: len(row)], row.astype(np.float32), -np.inf)
        if np.logaddexp.reduce(scores[own.first :]) > scores[: own.first].max() > -np.inf:
            flags[: own.first] = 0
            narrower[request.id] = np.packbits(flags, bitorder="little").view(np.int32)
    return narrower
