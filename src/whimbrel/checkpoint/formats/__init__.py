"""Converts the quantised tensors of a Hugging Face folder to `Weight`s, without loss.

The settings say which method to expect; whether a module uses it is read from its tensors, so no
list of modules left in float has to be interpreted.
"""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from whimbrel.checkpoint.base import Json, text_config
from whimbrel.checkpoint.formats.autoround import AutoRound
from whimbrel.checkpoint.formats.awq import Awq
from whimbrel.checkpoint.formats.compressed import CompressedTensors
from whimbrel.checkpoint.formats.fp8 import Fp8
from whimbrel.checkpoint.formats.gptq import Gptq
from whimbrel.checkpoint.formats.modelopt import ModelOpt
from whimbrel.checkpoint.formats.mxfp4 import Microscaled
from whimbrel.checkpoint.formats.stored import Format, StoredModule
from whimbrel.checkpoint.json_file import read_json
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.weights import Dense, GroupedInt, Weight

__all__ = ["MATRIX_ENDINGS", "Format", "find_settings", "open_format", "read_weight"]

MATRIX_ENDINGS = (".weight", ".qweight", ".weight_packed", "", "_blocks")
"""What follows a module's name in that of the tensor that holds its matrix."""

_METHODS: dict[str, type[Format]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Microscaled,
}
_OLD_FILES = ("quant_config.json", "quantize_config.json")
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def find_settings(folder: Path, config: Json) -> Json:
    """Return `quantization_config`, also from the files and key names that older tools used."""
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings or text_config(config).get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise CheckpointError("config.json: quantization_config must be an object")
    if "quant_method" not in settings:
        for name in _OLD_FILES:
            settings = read_json(folder / name, optional=True) | settings
    if "quant_algo" not in settings and settings.get("quant_method") in (None, "modelopt"):
        exported = read_json(folder / "hf_quant_config.json", optional=True)
        match exported.get("quantization", exported):
            case dict({"quant_algo": str()}) as found:
                settings = found | settings
    # ModelOpt keeps the name of its source's method when it turns FP8 experts into NVFP4.
    method = str(settings.get("quant_method") or "modelopt").removesuffix("_fp4")
    if settings.get("quant_algo") and method in ("modelopt", "modelopt_mixed", "fp8"):
        is_plain_fp8 = (method, settings["quant_algo"]) == ("fp8", "FP8")
        settings = settings if is_plain_fp8 else settings | {"quant_method": "modelopt"}
    if settings and "quant_method" not in settings:
        if settings.keys() & {"zero_point", *_OLD_KEYS}:
            settings = settings | {"quant_method": "awq"}
        elif settings.keys() & {"desc_act", "sym", "damp_percent"}:
            settings = settings | {"quant_method": "gptq"}
    return {_OLD_KEYS.get(key, key): value for key, value in settings.items()}


def open_format(settings: Json | None) -> Format | None:
    if not settings:
        return None
    name = settings.get("quant_method")
    method = _METHODS.get(str(name).lower().replace("_", "-").removeprefix("intel/"))
    if method is None:
        variant = f" ({settings['quant_algo']!s:.40})" if "quant_algo" in settings else ""
        raise CheckpointError(
            f"quantization_config: quant_method {name!r}{variant} is not supported; "
            f"Whimbrel reads {', '.join(_METHODS)}"
        )
    try:
        return msgspec.convert({k: v for k, v in settings.items() if v is not None}, method)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"quantization_config ({name}): {error}") from error


def read_weight(format: Format | None, module: StoredModule, *, bias: bool = False) -> Weight:
    weight = format.read(module) if format else None
    if weight is None:
        if not module.has("weight") and (module.has("qweight") or module.has("weight_packed")):
            raise CheckpointError(
                f"{module.name} is quantised in a way that quantization_config does not describe"
            )
        values = module.read("weight", module.shape[:: -1 if module.transposed else 1])
        weight = Dense(values.T if module.transposed else values)
    if isinstance(weight, GroupedInt):
        weight = _without_symmetric_zeros(weight)
    if weight.bias is None and (bias or module.has("bias")):
        values = module.read("bias", (module.rows,)).astype(np.float32)
        # Some GPTQ tools give every linear a bias of zeros.
        needed = bias or not isinstance(format, Gptq | AutoRound) or bool(values.any())
        if module.only and weight.shape != module.shape:
            values, needed = values[module.only.rows], needed and not module.only.columns.start
        weight = replace(weight, bias=values if needed else None)
    return weight


def _without_symmetric_zeros(weight: GroupedInt) -> GroupedInt:
    """Replace zero points that are all mid-range by one integer, which is smaller and faster."""
    middle = 1 << weight.bits - 1
    return replace(weight, zeros=middle) if np.all(weight.zeros == middle) else weight
