"""Makes the GGUF files that the peers run, from the same checkpoints that Whimbrel runs."""

import ctypes
import json
import os
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from cpu_random import SHAPES, write_random

from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.hub import locate

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "whimbrel-benchmarks"

Adder = Callable[[gguf.GGUFWriter, str, np.ndarray], None]

# GGUF key after the architecture's name: key of config.json.
_INTEGERS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}
_FLOATS = {
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
}


def gguf_file(model: str, kind: str) -> Path:
    """`kind` is q4_k_m, or a type such as bf16 or iq4_xs that covers the head too, for speed."""
    path = CACHE / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        if model in SHAPES:
            write_random(SHAPES[model], kind, draft)
        elif kind == "bf16":
            export(FolderCheckpoint(locate(model)), draft, add_tensor)
        else:
            _quantize(gguf_file(model, "bf16"), kind, draft)
        draft.rename(path)
    return path


def _quantize(source: Path, kind: str, target: Path) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    mix = f"{kind.upper()}_S" if kind in ("q3_k", "q4_k", "q5_k") else kind.upper()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    options.pure = kind != "q4_k_m"
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) != 0:
        raise RuntimeError(f"llama.cpp could not turn {source} into {kind}")


def export(checkpoint: FolderCheckpoint, path: Path, add: Adder, layers: int | None = None) -> None:
    """Write a model, or only its first `layers`, giving each tensor to `add`."""
    config = checkpoint.config | ({"num_hidden_layers": layers} if layers else {})
    family, pre_tokenizer = _FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family])
    for keys, add_key in ((_INTEGERS, writer.add_uint32), (_FLOATS, writer.add_float32)):
        for key, source in keys.items():
            if source in config:
                add_key(f"{writer.arch}.{key}", config[source])
    _add_tokenizer(writer, checkpoint, pre_tokenizer)

    names = gguf.get_tensor_name_map(family, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name in checkpoint.tensors.names():
        if ".layers." in name and int(name.split(".")[2]) >= config["num_hidden_layers"]:
            continue
        values = checkpoint.tensors.read(name)
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbouring rows
            order = np.arange(len(values)).reshape(-1, 2, head_dim // 2).swapaxes(1, 2)
            values = values[order.ravel()]
        if ".input_linear." in name:
            for half, rows in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                add(writer, f"blk.{name.split('.')[2]}.ffn_{half}_exps.weight", rows)
        else:
            add(writer, names.get_name(name, try_suffixes=[".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tensor(writer: gguf.GGUFWriter, name: str, values: np.ndarray) -> None:
    if values.ndim == 1 or "ffn_gate_inp" in name:  # llama.cpp wants norms and routers in float32
        writer.add_tensor(name, values.astype(np.float32))
    else:
        data = np.ascontiguousarray(values, "bfloat16").view(np.uint8)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: FolderCheckpoint, pre: str) -> None:
    tokenizer = json.loads(checkpoint.tokenizer_json())
    pieces = [("", gguf.TokenType.UNUSED)] * checkpoint.config["vocab_size"]
    for text, token in tokenizer["model"]["vocab"].items():
        pieces[token] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        pieces[added["id"]] = added["content"], gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in pieces])
    writer.add_token_types([kind for _, kind in pieces])
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer)
