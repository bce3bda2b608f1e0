"""Lists the tensors of a `pytorch_model.bin`, without PyTorch and without running any of it."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

_STORAGES = {
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "BoolStorage": ("BOOL", 1),
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a name and an extra field


class Entry(NamedTuple):
    """A tensor's file, type, shape and byte range. `dtype` is a safetensors name, such as `F16`."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def list_tensors(path: Path) -> dict[str, Entry]:
    """Return the tensors by name. Raises `ValueError` unless all values are contiguous tensors."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            tensors = _Unpickler(path, archive, name).load()
        if not all(isinstance(entry, Entry) for entry in tensors.values()):
            raise ValueError("it holds more than tensors")
        return {str(name): entry for name, entry in tensors.items()}
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        EOFError,
        LookupError,
        struct.error,
    ) as error:
        raise ValueError(str(error)) from error


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, archive: zipfile.ZipFile, name: str) -> None:
        super().__init__(io.BytesIO(archive.read(name)))
        self._path, self._archive, self._root = path, archive, name.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        known: dict[tuple[str, str], object] = {("torch", each): each for each in _STORAGES}
        known["collections", "OrderedDict"] = OrderedDict
        known["torch._utils", "_rebuild_tensor_v2"] = self._tensor
        known["torch._utils", "_rebuild_parameter"] = lambda tensor, *_: tensor
        if (module, name) not in known:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, and only tensors are read")
        return known[module, name]

    def persistent_load(self, pid: Any) -> tuple[str, zipfile.ZipInfo]:
        return pid[1], self._archive.getinfo(f"{self._root}/{pid[2]}")

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *_: object) -> Entry:
        (dtype, size), info = _STORAGES[storage[0]], storage[1]
        count = 1
        for length, stride in reversed(list(zip(shape, strides, strict=True))):
            if length < 0 or (length > 1 and stride != count):
                raise ValueError("a tensor is not contiguous")
            count *= length
        if (
            info.compress_type != zipfile.ZIP_STORED
            or not 0 <= offset <= info.file_size // size - count
        ):
            raise ValueError("a tensor is compressed, or lies outside its storage")
        with self._path.open("rb") as file:
            file.seek(info.header_offset)
            names = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        start = info.header_offset + _LOCAL_HEADER.size + names + offset * size
        return Entry(self._path, dtype, tuple(shape), start, start + count * size)
