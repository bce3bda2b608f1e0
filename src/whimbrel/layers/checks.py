"""Checks on a checkpoint's files, before and after a model is built from them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.digests import partial_checksum, sampled_digest
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.core.errors import CheckpointError
from whimbrel.distributed.ranks import Group

_SAMPLES = 64


@contextmanager
def checked_loading(checkpoint: Checkpoint, world: Group) -> Iterator[None]:
    """Check the loading done in this block: same files on all ranks, unchanged, and all read."""
    with checkpoint.unchanging():
        if world.place.size > 1:
            _check_same_files(checkpoint, world)
        yield
    checkpoint.check_all_used()


def _check_same_files(checkpoint: Checkpoint, world: Group) -> None:
    """Refuse weights that differ between ranks.

    Every byte is read only if the ranks have separate copies. Those of one copy share the work.
    """
    files = checkpoint.weight_files
    contents = _digest(checkpoint.config, sampled_digest(files, _SAMPLES))
    own_copy = _digest([_copy_id(file) for file in files])
    digests, copies = zip(*world.exchange([contents, own_copy]), strict=True)
    if len(set(digests)) == 1 and len(set(copies)) > 1:
        part = copies[: world.place.at].count(own_copy)
        terms = world.exchange([partial_checksum(files, part, copies.count(own_copy))])
        sums: Counter[int] = Counter()
        for copy, (term,) in zip(copies, terms, strict=True):
            sums[copy] += term
        digests = tuple(sums[copy] for copy in copies)
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise CheckpointError(
                f"the weights of rank {rank} differ from those of rank 0: "
                "give every host the same files"
            )


def _copy_id(file: CheckpointFile) -> object:
    """Identify a copy of a file. Copies that the hub names by their SHA-256 count as one."""
    target = file.path.resolve()
    is_blob = target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name)
    return target.name if is_blob else file.stamp


def _digest(*facts: object) -> int:
    """Hash `facts` to 56 bits, which fit the integers that ranks exchange."""
    data = msgspec.json.encode(facts, order="sorted")
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
