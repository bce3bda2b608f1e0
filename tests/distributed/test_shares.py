"""Every family and format, cut among ranks that are threads: no process has to start."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.engine import assert_same_answers, open_engine, random_prompt, run
from tests.support.gguf_file import gguf_checkpoint
from tests.support.quantized import (
    SCHEMES,
    WITH_HEAD_AND_ROUTER,
    mxfp4_blocks_checkpoint,
    quantized_checkpoint,
    quantized_hybrid,
)
from tests.support.tiny import FAMILIES, HYBRID_FAMILIES, save, tiny_model
from whimbrel import WhimbrelError
from whimbrel.checkpoint import open_checkpoint
from whimbrel.checkpoint.sharding import Share, take_columns
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.ranks import Place
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.wiring import connect_ranks
from whimbrel.engine import Engine
from whimbrel.loader.device import open_backend
from whimbrel.ops.weights import Mxfp4

FLAGS = {"device": "cpu", "dtype": "float32", "threads": 1, "max_total_tokens": 512}


def answers_of(engine):
    params = {"max_tokens": 4, "temperature": 0, "logprobs": 3, "prompt_logprobs": 1}
    return run(engine, [random_prompt(45), random_prompt(3)], **params)


def in_threads(model, size, work, **flags):
    """Start an engine on each rank, and return the results of `work` on them."""
    store, settings = dist.HashStore(), EngineSettings(**FLAGS | flags, tp=size)

    def rank(at):
        rendezvous = Rendezvous(store, Place(at, size), Place(at, size))
        checkpoint = open_checkpoint(str(model))
        ops = open_backend(settings, checkpoint)
        ranks, _ = connect_ranks(
            rendezvous, rendezvous.gloo("hosts", rendezvous.world), ops, settings
        )
        return work(Engine(checkpoint, settings, ops, ranks))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


def check(model, size):
    expected = answers_of(open_engine(model, **FLAGS))
    for answers in in_threads(model, size, answers_of):
        assert_same_answers(answers, expected)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", *FAMILIES])
def test_family(tmp_path, family, size):
    check(save(tiny_model(family, tie_word_embeddings=size == 2), tmp_path), size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", SCHEMES)
def test_format(tmp_path, name, size):
    """Three groups of 128 are shared unevenly by two ranks, and have to be divided for four."""
    sizes = {"num_experts": 8, "mlp_only_layers": [0], "attention_bias": True}
    sizes |= {"intermediate_size": 384}
    folder, _ = quantized_checkpoint(
        tmp_path, SCHEMES[name], "qwen3_moe", WITH_HEAD_AND_ROUTER, **sizes
    )
    check(folder, size)


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "fp8-block"])
@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_format_of_a_hybrid(tmp_path, family, name):
    check(quantized_hybrid(tmp_path, SCHEMES[name], family)[0], 2)


@pytest.mark.parametrize(
    ("family", "biases"), [("lfm2", ["conv_bias"]), ("nemotron_h", ["use_bias", "mlp_bias"])]
)
def test_a_hybrid_adds_each_bias_once(tmp_path, family, biases):
    check(save(tiny_model(family, **dict.fromkeys(biases, True)), tmp_path), 2)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "F16"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_gguf(tmp_path, kind, family):
    check(gguf_checkpoint(tmp_path, kind, family, intermediate_size=768)[0], 2)


def test_mxfp4_stacks(tmp_path):
    check(mxfp4_blocks_checkpoint(tmp_path)[0], 2)


@pytest.mark.parametrize("quantization", ["int4", "int8", "fp8"])
def test_rounding_while_loading_with_an_fp8_cache(tmp_path, quantization):
    folder = save(tiny_model("llama", hidden_size=256, intermediate_size=640), tmp_path)
    flags = {"dtype": "bfloat16", "quantization": quantization, "kv_cache_dtype": "fp8"}
    flags["calibrate"] = False  # with which ranks round their shares to the same codes
    answers = (
        in_threads(folder, 2, answers_of, **flags)[0],
        answers_of(open_engine(folder, **FLAGS | flags)),
    )
    ours, expected = ([row.logprob for row in each[0].prompt_logprobs] for each in answers)
    assert np.abs(np.subtract(ours, expected)).mean() < 0.1


def test_each_rank_holds_its_share(tmp_path):
    folder = save(
        tiny_model("llama", hidden_size=256, intermediate_size=1024, vocab_size=512), tmp_path
    )
    whole = open_engine(folder, **FLAGS).ops.packer.nbytes
    for share in in_threads(folder, 2, lambda engine: engine.ops.packer.nbytes):
        assert share == pytest.approx(whole / 2, rel=0.01)


@pytest.mark.parametrize("name", ["awq", "gptq"])
def test_formats_that_are_converted_give_only_the_share(tmp_path, name):
    checkpoint = open_checkpoint(str(quantized_checkpoint(tmp_path, SCHEMES[name])[0]))
    module, share = ("model.layers.0.mlp.down_proj", 128, 256), Share(slice(32, 64), slice(64, 192))
    own = checkpoint.matrix(*module, only=share).dequantize()
    np.testing.assert_array_equal(own, checkpoint.matrix(*module).dequantize()[share])


def test_a_cut_inside_a_block_is_refused():
    weight = Mxfp4(np.zeros((4, 32), np.uint8), np.zeros((4, 2), np.uint8))
    with pytest.raises(WhimbrelError, match="cannot be cut at columns 16 and 32"):
        take_columns(weight, slice(16, 32))


def test_spans():
    def spans(size, *arguments):
        return [Place(at, size).span(*arguments).indices(999)[:2] for at in range(size)]

    assert spans(2, 384, 128) == [(0, 256), (256, 384)]
    assert spans(4, 384, 128) == [(0, 128), (128, 256), (256, 320), (320, 384)]
    assert spans(2, 203, 16) == [(0, 112), (112, 203)]
    assert [Place(at, 4).heads(2, "", copies=True).start for at in range(4)] == [0, 0, 1, 1]
    with pytest.raises(WhimbrelError, match="4 ranks cannot share the model's 6 pairs evenly"):
        Place(0, 4).heads(6, "pairs", copies=True)
