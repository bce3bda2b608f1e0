"""GGUF files against the `gguf` package's dequantiser and transformers."""

import re
from functools import partial

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.gguf_file import ARCHITECTURES, QUANTISED, gguf_checkpoint, make_blocks
from tests.support.tiny import oracle_logprobs
from whimbrel.backends.cpu import CpuBackend
from whimbrel.checkpoint import open_checkpoint
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.gguf.header import TensorInfo
from whimbrel.checkpoint.gguf.tensors import read_matrix
from whimbrel.checkpoint.sharding import take_columns
from whimbrel.core.errors import CheckpointError, SettingsError

on_devices = pytest.mark.parametrize("device", ["reference", "cpu"])
Q4_K_M = {"attn_v|ffn_down|^output": "Q6_K", "": "Q4_K"}


def check(path, oracle, device="reference"):
    engine = open_engine(path, device=device, dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(40,))


def random_matrix(folder, kind, shape):
    """Random blocks, and the weight that is read from them."""
    random = np.random.default_rng(0)
    blocks = make_blocks(random.normal(size=shape).astype(np.float32), kind, random)
    (folder / "blocks").write_bytes(b"lead" + blocks.tobytes())
    info = TensorInfo("w", Type[kind], shape, 4)
    return blocks, read_matrix(CheckpointFile(folder / "blocks"), info)


@pytest.mark.parametrize("kind", QUANTISED)
def test_blocks_are_held_exactly_and_at_their_size(tmp_path, kind):
    blocks, weight = random_matrix(tmp_path, kind, (192, 1536))  # more than one piece
    expected = gguf.dequantize(blocks, Type[kind])
    np.testing.assert_array_equal(weight.dequantize(), expected)
    linear = CpuBackend("bfloat16", 1).linear
    packed = linear.pack([weight])
    assert packed.nbytes <= 1.15 * blocks.nbytes
    np.testing.assert_array_equal(linear.embed(np.arange(192, dtype=np.int32), packed), expected)


@pytest.mark.parametrize("span", [slice(256, 768), slice(384, 768)], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "IQ1_M", "IQ3_S", "IQ4_XS", "TQ2_0", "NVFP4"])
def test_a_rank_holds_its_columns_exactly(tmp_path, kind, span):
    blocks, weight = random_matrix(tmp_path, kind, (20, 768))
    linear = CpuBackend("bfloat16", 1).linear
    rows = linear.embed(np.arange(20, dtype=np.int32), linear.pack([take_columns(weight, span)[0]]))
    np.testing.assert_array_equal(rows, gguf.dequantize(blocks, Type[kind])[:, span])


@pytest.mark.parametrize("kind", [*QUANTISED, "F32", "F16", "BF16"])
def test_type_in_linears_experts_embedding_and_head(tmp_path, kind, caplog):
    check(*gguf_checkpoint(tmp_path, kind, "mixtral", num_local_experts=3), "cpu")
    assert "widened" not in caplog.text


@on_devices
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture_with_mixed_types(tmp_path, model_type, device):
    overrides = {
        "llama": {"attention_bias": True, "head_dim": 128},
        "qwen2": {"tie_word_embeddings": True},
        "granitemoeshared": {"shared_intermediate_size": 256},
        "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},  # fixed in GGUF
    }.get(model_type, {})
    sizes = {"num_hidden_layers": 2} | overrides
    check(*gguf_checkpoint(tmp_path, Q4_K_M, model_type, **sizes), device)


def test_mixtral_with_one_tensor_for_each_expert(tmp_path):
    def unstack(writer):
        for name in [name for name in writer.tensors[0] if "_exps" in name]:
            for index, matrix in enumerate(writer.tensors[0].pop(name).tensor):
                writer.add_tensor(name.replace("_exps", f".{index}"), matrix, raw_dtype=Type.Q8_0)

    check(*gguf_checkpoint(tmp_path, "Q8_0", "mixtral", unstack))


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling(tmp_path, kind):
    def scale(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(16.0)
        writer.add_rope_scaling_orig_ctx_len(64)

    rope = {"rope_type": kind, "rope_theta": 500.0, "factor": 16.0}
    rope |= {"original_max_position_embeddings": 64} if kind == "yarn" else {}
    check(*gguf_checkpoint(tmp_path, "F16", edit=scale, rope_parameters=rope))


def test_rope_frequencies_are_divided(tmp_path):
    divisors = np.linspace(1, 8, 32, dtype=np.float32)
    path, oracle = gguf_checkpoint(
        tmp_path, "F16", edit=lambda writer: writer.add_tensor("rope_freqs.weight", divisors)
    )
    oracle.model.rotary_emb.inv_freq.numpy()[:] /= divisors
    check(path, oracle)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("F16", "float16"), ("F32", "float32"), ("Q4_0", "bfloat16")]
)
def test_default_dtype(tmp_path, kind, dtype):
    path, _ = gguf_checkpoint(tmp_path, kind)
    assert open_engine(path, device="reference").ops.dtype.name == dtype


def setting(key, value):
    def edit(writer):
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


def extra_tensor(name, value):
    return lambda writer: writer.add_tensor(name, np.full(1, value, np.float32))


def test_what_published_files_carry_harmlessly(tmp_path):
    keys = {
        "llama.vocab_size": 203,
        "llama.attention.causal": True,
        "llama.attention.value_length": 64,
        "llama.expert_count": 0,
        "llama.pooling_type": 3,
        "llama.rope.dimension_count": 64,
        "llama.rope.mrope_section": [8, 12, 12],
        "llama.rope.scaling.finetuned": True,
        "llama.use_parallel_residual": True,
        "llama.tensor_data_layout": "Meta AI original pth",
        "general.basename": "tiny",
        "quantize.imatrix.chunks_count": 125,
        "mradermacher.quantize_version": "2",
    }

    def edit(writer):
        extra_tensor("blk.0.attn_q.input_scale", 3)(writer)
        for key, value in keys.items():
            setting(key, value)(writer)

    check(*gguf_checkpoint(tmp_path, "F16", edit=edit))


@pytest.mark.parametrize(
    ("key", "value", "in_transformers"),
    [
        ("yarn_truncate", False, {"truncate": False}),
        ("yarn_attn_factor", 0.8, {"attention_factor": 0.8}),
        ("attn_factor", 0.8, {"attention_factor": 0.8 * (1 + 0.1 * np.log(4).item())}),
    ],
)
def test_yarns_other_keys(tmp_path, key, value, in_transformers):
    def edit(writer):
        keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64, key: value}
        for name, each in keys.items():
            setting(f"llama.rope.scaling.{name}", each)(writer)

    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    check(*gguf_checkpoint(tmp_path, "F16", edit=edit, rope_parameters=rope | in_transformers))


@pytest.mark.parametrize("normalizes", [True, False])
def test_ollamas_key_for_normalising_the_experts_weights(tmp_path, normalizes):
    key = setting("qwen3moe.norm_top_k_prob", normalizes)
    check(*gguf_checkpoint(tmp_path, "F16", "qwen3_moe", key, norm_topk_prob=normalizes))


def test_a_sliding_window(tmp_path):
    window = setting("llama.attention.sliding_window", 9)
    check(*gguf_checkpoint(tmp_path, "F16", "mixtral", window, sliding_window=9))


@pytest.mark.parametrize("kind", ["NVFP4", "F16", "Q4_1", "Q6_K", "MXFP4", "IQ2_S", "IQ4_XS"])
def test_a_scale_multiplies_its_matrix_or_its_expert(tmp_path, kind):
    factors = {"blk.0.attn_q": [1.7], "output": [0.6], "blk.0.ffn_down_exps": [0.5, 2, 3]}

    def edit(writer):
        for name, values in factors.items():
            writer.add_tensor(f"{name}.scale", np.array(values, np.float32))

    path, oracle = gguf_checkpoint(tmp_path, kind, "mixtral", edit, num_local_experts=3)
    (layer,) = oracle.model.layers
    layer.self_attn.q_proj.weight.data *= 1.7
    oracle.lm_head.weight.data *= 0.6
    layer.mlp.experts.down_proj.data.numpy()[:] *= np.array([0.5, 2, 3])[:, None, None]
    check(path, oracle, "cpu")


def spoil_scale(writer):
    writer.tensors[0]["blk.0.ffn_up.weight"].tensor[5, :2] = 255


def retype(kind):
    def edit(writer):
        writer.tensors[0]["blk.0.attn_norm.weight"].dtype = kind

    return edit


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (setting("general.architecture", "mamba"), "architecture 'mamba' is not supported"),
        (setting("llama.block_count", None), "has no llama.block_count"),
        (setting("llama.block_count", 2), "tensor blk.1.attn_norm.weight is missing"),
        (setting("llama.attention.head_count", [4, 4]), "llama.attention.head_count"),
        (setting("llama.attention.head_count", 0), "llama.attention.head_count"),
        (setting("llama.feed_forward_length", 512), "ffn_down.weight has shape [256, 256]"),
        (setting("llama.rope.dimension_count", 32), "rope.dimension_count 32"),
        (setting("llama.attention.future_gain", 2.0), "llama.attention.future_gain 2.0"),
        (setting("llama.attention.causal", False), "llama.attention.causal False"),
        (setting("llama.logit_scale", 8.0), "llama.logit_scale 8.0"),  # only Granite has one
        (setting("llama.rope.scaling.yarn_ext_factor", 0.5), "yarn_ext_factor 0.5"),
        (setting("prism.hadamard.block_size", 64), "prism.hadamard.block_size"),
        (extra_tensor("blk.0.attn_q_norm.weight", 1), "blk.0.attn_q_norm.weight is not used"),
        (extra_tensor("blk.0.attn_q.scale", np.nan), "attn_q.scale holds a scale that is not"),
        (setting("llama.rope.scaling.type", "longrope"), "longrope"),
        (setting("split.count", 3), "like NAME-00001-of-00003.gguf"),
        (spoil_scale, "blk.0.ffn_up.weight holds a scale that is not finite"),
        (retype(999), "attn_norm.weight has the unknown GGUF type 999"),
        (retype(Type.I32), "attn_norm.weight has the unsupported type I32"),
    ],
)
def test_refusals(tmp_path, edit, text):
    path, _ = gguf_checkpoint(tmp_path, "Q4_0", edit=edit)
    with pytest.raises(CheckpointError, match=re.escape(text)):
        open_engine(path, device="reference")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path, _ = gguf_checkpoint(tmp_path, "Q4_0")
    data = path.read_bytes()
    for length in [*range(0, 1500, 7), len(data) // 2, len(data) - 40]:
        path.write_bytes(data[:length])
        with pytest.raises(CheckpointError, match=r"neither|cut short|truncated"):
            open_checkpoint(str(path))


def test_a_damaged_header_opens_or_is_refused(tmp_path):
    path, _ = gguf_checkpoint(tmp_path, "Q4_0")
    data, refused = path.read_bytes(), 0
    with path.open("r+b", buffering=0) as file:
        for place in range(1200):
            file.seek(0)
            file.write(data[:place] + b"\xff")
            try:
                open_checkpoint(str(path))
            except CheckpointError:
                refused += 1
    assert refused > 500


def test_mistaken_ways_to_name_a_file(tmp_path):
    path, _ = gguf_checkpoint(tmp_path, "Q4_0")
    with pytest.raises(CheckpointError, match=r"name a GGUF file, such as .*model\.gguf"):
        open_checkpoint(str(tmp_path))
    with pytest.raises(SettingsError, match="dummy needs a folder"):
        open_checkpoint(str(path), "dummy")


@pytest.mark.parametrize("types", ["Q4_0", Q4_K_M], ids=["Q4_0", "Q4_K_M"])
def test_the_integer_kernels_stay_close(tmp_path, types):
    (path, oracle), prompt = gguf_checkpoint(tmp_path, types), random_prompt(40)
    (answer,) = run(open_engine(path, device="cpu"), [prompt], max_tokens=1, prompt_logprobs=0)
    expected = oracle_logprobs(oracle, prompt)[np.arange(39), prompt[1:]]
    assert np.abs([scored.logprob for scored in answer.prompt_logprobs] - expected).mean() < 0.06
