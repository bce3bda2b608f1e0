"""Opens the header of a GGUF model, which may be split over files, or still be on the hub."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from whimbrel.checkpoint.file import CheckpointFile, RemoteFile
from whimbrel.checkpoint.gguf.header import CutHeaderError, Header, TensorInfo
from whimbrel.checkpoint.gguf_names import part_names
from whimbrel.core.errors import CheckpointError

_LONGEST_HEADER = 1 << 28  # bytes; the largest vocabularies take a tenth of that


def open_header(path: Path) -> Header:
    """Read the header of a whole file, or of the split model that it is a part of."""
    given = _open_part(path)
    if (count := given.get("split.count", int, 1)) <= 1:
        return given
    names = part_names(path.name)  # not the link's target, which in the hub's cache is a hash
    if len(names) != count:
        raise CheckpointError(
            f"{path} is one of {count} parts: name it like NAME-00001-of-{count:05}.gguf"
        )
    paths = [path.with_name(name) for name in names]
    for each in paths:
        if not each.exists():
            raise CheckpointError(f"{each} is missing: the model has {count} parts")
    return _joined([given if each == path else _open_part(each) for each in paths])


def fetch_header(files: list[RemoteFile]) -> Header:
    """Read the header of a model on the hub, from the start of each of its parts."""
    parts = [_fetch_part(file) for file in files]
    return _joined(parts) if len(parts) > 1 else parts[0]


def _open_part(path: Path) -> Header:
    file = CheckpointFile(path)
    try:
        header = Header(path, file.map(0, np.dtype(np.uint8), (file.size,)).data)
    finally:
        file.check_unchanged()
    for info in header.tensors.values():
        if (end := info.start + info.size) > file.size:
            raise CheckpointError(
                f"{path} is truncated: tensor {info.name} ends at byte {end} of {file.size}"
            )
    header.files.append(file)
    return header


def _fetch_part(file: RemoteFile) -> Header:
    start, enough = bytearray(), 1 << 16
    with closing(file.stream()) as chunks:
        for chunk in chunks:
            start += chunk
            if len(start) < enough:
                continue
            try:
                return Header(Path(file.name), memoryview(bytes(start)))
            except CutHeaderError:
                if len(start) > _LONGEST_HEADER:
                    raise
                enough = 2 * len(start)
    return Header(Path(file.name), memoryview(start))


def _joined(parts: list[Header]) -> Header:
    """Add the tensors and files of the other parts to the first, which has the model's keys."""
    first = parts[0]
    tensors: dict[str, TensorInfo] = {}
    total = first.get("split.tensors.count", int)
    for number, part in enumerate(parts):
        found = [part.get(f"split.{key}", int) for key in ("no", "count", "tensors.count")]
        if found != [number, len(parts), total]:
            raise CheckpointError(
                f"{part.path} is part {found[0] + 1} of {found[1]} of a model with {found[2]} "
                f"tensors, not part {number + 1} of {len(parts)} of one with {total}"
            )
        tensors |= {name: replace(info, part=number) for name, info in part.tensors.items()}
    if len(tensors) != total:
        raise CheckpointError(f"the parts of {first.path} hold {len(tensors)} of {total} tensors")
    first.tensors, first.files = tensors, [file for part in parts for file in part.files]
    return first
