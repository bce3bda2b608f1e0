"""The names of GGUF files: the parts of a split model, and the quantisations in a repository."""

import re
from collections.abc import Collection

from whimbrel.core.errors import CheckpointError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_NOT_MODELS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")


def part_names(name: str) -> list[str]:
    """Return the names of all parts of a model, given that of any one."""
    if (part := _PART.fullmatch(name)) is None:
        return [name]
    count = int(part[3])
    return [f"{part[1]}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)] or [name]


def model_files(names: Collection[str]) -> list[str]:
    """Return the GGUF files that are a whole model or its first part, in order."""
    firsts = {part_names(name)[0] for name in names if name.endswith(".gguf")}
    return sorted(
        name for name in firsts if not any(word in name.rpartition("/")[2] for word in _NOT_MODELS)
    )


def tagged(names: Collection[str], tag: str) -> list[str]:
    """Return the names that have a tag such as Q4_K_M, in any letter case."""
    pattern = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    return list(filter(pattern.search, names))


def choose_files(repository: str, names: Collection[str], wanted: str | None) -> list[str]:
    """Return the parts of the model that a tag or a path selects, as llama.cpp would."""
    if wanted and wanted.endswith(".gguf") and wanted in names:
        return part_names(wanted)
    models = model_files(names)
    for tag in [wanted] if wanted else _USUAL_TAGS:
        if found := tagged(models, tag):
            return part_names(found[0])
    if wanted or not models:
        others = f"; it has {', '.join(models):.2000}" if models else ""
        raise CheckpointError(f"{repository!r} has no GGUF file for {wanted!r}{others}")
    return part_names(models[0])
