"""Digests that tell one model's files from another's."""

import hashlib
import json
import zlib
from collections.abc import Sequence

from whimbrel.checkpoint.base import Checkpoint
from whimbrel.checkpoint.file import CheckpointFile

FINGERPRINT_SAMPLES = 1024
_SAMPLE_BYTES = 4096
_CHUNK_BYTES = 1 << 24


def sampled_digest(files: Sequence[CheckpointFile], samples: int) -> bytes:
    """Hash each file's size, and about `samples` pages spread evenly over all the files.

    It tells apart models that were trained or converted differently, but not a damaged byte.
    """
    digest = hashlib.blake2b(digest_size=16)
    for file in files:
        digest.update(file.size.to_bytes(8))
        count = max(samples // len(files), 2)
        for index in range(count):
            digest.update(file.read(file.size * index // count, _SAMPLE_BYTES))
    return digest.digest()


def full_digest(file: CheckpointFile) -> bytes:
    """Hash every byte of a file. Refuse one that is no longer what its path names."""
    digest = hashlib.sha256()
    for start in range(0, file.size, _CHUNK_BYTES):
        digest.update(file.read(start, _CHUNK_BYTES))
    file.check_unchanged()
    return digest.digest()


def replaced_parts(checkpoint: Checkpoint) -> bytes:
    """Return the tokenizer and config keys that flags put in place of the stored ones, if any."""
    parts: list[object] = [checkpoint.source.hf_overrides]
    if checkpoint.tokenizer_folder:
        parts += checkpoint.tokenizer_json(), checkpoint.tokenizer_config()
    return json.dumps(parts, sort_keys=True).encode() if any(parts) else b""


def partial_checksum(files: Sequence[CheckpointFile], part: int, parts: int) -> int:
    """Checksum one of `parts` shares of the files' bytes, so that ranks can split the reading.

    The sum over all shares covers every byte, and does not depend on `parts`.
    """
    chunks = [(file, start) for file in files for start in range(0, file.size, _CHUNK_BYTES)]
    numbered = list(enumerate(chunks))[part::parts]
    return sum(zlib.crc32(file.read(start, _CHUNK_BYTES), n) for n, (file, start) in numbered)
