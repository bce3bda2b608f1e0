"""Reads the files in which sentence-transformers says how a model's states become one vector."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.json_file import read_json
from whimbrel.core.errors import CheckpointError
from whimbrel.core.text_file import read_text

T = TypeVar("T")

PIPELINE = "sentence_pipeline"
"""The key under which a checkpoint's config holds its `Pipeline`, if it embeds or scores."""

ENCODERS = ("bert", "modernbert", "nomic_bert", "roberta", "xlm-roberta")
DECODERS = ("qwen3",)
SETTINGS_FILES = (
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "[0-9]_*/config.json",
)
FILES = (*SETTINGS_FILES, "[0-9]_Dense/model.safetensors", "[0-9]_Dense/pytorch_model.bin")

Size = Annotated[int, msgspec.Meta(gt=0)]
TokenId = Annotated[int, msgspec.Meta(ge=0)]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Function = Literal["Identity", "Tanh", "Sigmoid", "ReLU", "GELU"]  # as `torch.nn` names them

_OLD_MODES = {  # in the order in which they are concatenated
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_UNSUPPORTED = ("processing_kwargs", "query_length", "document_length", "query_expansion")


class DenseModule(msgspec.Struct, frozen=True):
    """A linear layer after pooling, whose weights are in the folder `path`."""

    path: str
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: Function = "Tanh"
    use_residual: Literal[False] = False


class Pipeline(msgspec.Struct, frozen=True, kw_only=True):
    """What comes before and after the transformer, in a model that embeds or scores texts."""

    is_cross_encoder: bool = False  # whether it reads a pair of texts, and gives one score
    max_length: Size | None = None  # tokens
    lower_case: bool = False
    prompts: dict[str, str | None] = {}  # by name
    default_prompt_name: str | None = None

    modes: tuple[Mode, ...] = ()  # none for a model that scores with a head of its own
    include_prompt: bool = True
    dense: tuple[DenseModule, ...] = ()
    answers: tuple[TokenId, ...] = ()  # a language model scores by one logit, less any other

    normalize: bool = False
    truncate_dim: Size | None = None
    activation: Function = "Sigmoid"  # of a score


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return _last_word(self.type)


def read_pipeline(folder: Path, config: Json) -> Pipeline | None:
    """Read a folder's pipeline, or return `None` if its model does not embed or score."""
    kind, has_modules = config.get("model_type"), (folder / "modules.json").exists()
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    if not (kind in ENCODERS or (kind in DECODERS and (has_modules or classifies))):
        return None
    general = read_json(folder / "config_sentence_transformers.json", optional=True)
    fields = {key: general.get(key) for key in ("prompts", "default_prompt_name", "truncate_dim")}
    fields |= _read_modules(folder) if has_modules else {}
    if "answers" in fields and kind in ENCODERS:
        raise CheckpointError(f"{folder}: the module LogitScore needs a causal model")
    if not ("modes" in fields or "answers" in fields or classifies):
        fields["modes"] = ["mean" if kind in ENCODERS else "lasttoken"]
    is_cross_encoder = "modes" not in fields or general.get("model_type") == "CrossEncoder"
    fields |= _read_text_settings(folder, is_cross_encoder)

    inner = config.get("sentence_transformers")
    activation = (
        general.get("activation_fn")
        or (isinstance(inner, dict) and inner.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
    )
    fields["activation"] = _last_word(activation or "Sigmoid")
    fields["is_cross_encoder"] = is_cross_encoder
    pipeline = _convert(fields, Pipeline, f"the sentence-transformers files in {folder}")
    if pipeline.default_prompt_name not in (None, *pipeline.prompts):
        raise CheckpointError(f"{folder}: default_prompt_name is not one of the prompts")
    return pipeline


def scores_by_logits(config: Json) -> bool:
    """Whether this is a reranker that is still a language model, and so also generates."""
    return PIPELINE in config and bool(config[PIPELINE]["answers"])


def _read_text_settings(folder: Path, is_cross_encoder: bool) -> Json:
    settings = read_json(path := folder / "sentence_bert_config.json", optional=True)
    for key in _UNSUPPORTED:
        if settings.get(key):
            raise CheckpointError(f"{path}: {key} is not supported")
    if not is_cross_encoder and "message" in (settings.get("modality_config") or ()):
        raise CheckpointError(f"{path}: embedding through a chat template is not supported")
    tokenizer = read_json(folder / "tokenizer_config.json", optional=True)
    limit = settings.get("max_seq_length") or tokenizer.get("model_max_length")
    if isinstance(limit, int | float):
        limit = int(min(limit, 2**31))  # transformers writes 1e30 for no limit
    return {"max_length": limit, "lower_case": settings.get("do_lower_case")}


def _read_modules(folder: Path) -> Json:
    path = folder / "modules.json"
    try:
        modules = msgspec.json.decode(read_text(path, CheckpointError), type=list[_Module])
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{path} is not a list of modules: {error}") from error
    if any(Path(module.path).name != module.path or module.path == ".." for module in modules):
        raise CheckpointError(f"{path}: a module's path must be a folder beside it")
    normalize = len(modules) > 2 and modules[-1].kind == "Normalize"
    match [module.kind for module in modules[: len(modules) - normalize]]:
        case _ if modules and modules[0].path:
            raise CheckpointError(f"{path}: a first module in a folder of its own is not supported")
        case ["Transformer"]:
            return {}
        case ["Transformer", "LogitScore"]:
            settings = read_json(folder / modules[1].path / "config.json")
            yes, no = settings.get("true_token_id"), settings.get("false_token_id")
            return {"answers": [yes] if no is None else [yes, no]}
        case ["Transformer", "Pooling", *rest] if set(rest) <= {"Dense"}:
            dense = [_read_dense(folder, each.path) for each in modules if each.kind == "Dense"]
            pooling = _read_pooling(folder / modules[1].path / "config.json")
            return pooling | {"dense": dense, "normalize": normalize}
    raise CheckpointError(
        f"{path}: the modules {', '.join(module.kind for module in modules):.200} are not "
        "supported, only a Transformer and then LogitScore, or Pooling, any Dense and Normalize"
    )


def _read_pooling(path: Path) -> Json:
    settings = read_json(path)
    old = [mode for key, mode in _OLD_MODES.items() if settings.get(key)]
    modes = settings.get("pooling_mode") or old or "mean"
    return {
        "modes": [modes] if isinstance(modes, str) else modes,
        "include_prompt": settings.get("include_prompt"),
    }


def _read_dense(folder: Path, name: str) -> DenseModule:
    settings = read_json(path := folder / name / "config.json")
    function = _last_word(settings.get("activation_function", "Tanh"))
    fields = settings | {"path": name, "activation_function": function}
    return _convert(fields, DenseModule, str(path))


def _convert(fields: Json, kind: type[T], source: str) -> T:
    try:
        return msgspec.convert({k: v for k, v in fields.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source}: {error}") from error


def _last_word(class_path: Any) -> str:
    """A class's own name. The packages that hold them have changed between versions."""
    return str(class_path).rpartition(".")[2]
