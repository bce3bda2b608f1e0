"""Ranks and CPU experts, as far as one GPU can show them."""

import gc

import numpy as np
import pytest
import torch

from tests.support.drafts import RandomHead
from tests.support.engine import assert_same_answers, open_engine, random_prompt, run
from tests.support.gpu import HALF, HAS_GPU, needs_gpu, on_gpu
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.ranks import OVERLAP, busy_day, check_layout
from tests.support.tiny import save, tiny_model
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.group import ProcessGroup
from whimbrel.distributed.overlap import Interleaver
from whimbrel.distributed.ranks import Ranks, Transport
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.transports import AllToAll, Gather
from whimbrel.engine import Engine
from whimbrel.loader.device import open_backend

pytestmark = pytest.mark.usefixtures("interpreter_as_gpu")
FLAGS = {"device": "cuda", "dtype": "float32", "max_total_tokens": 8192}
FLAGS |= {"max_num_batched_tokens": 512}
EVERYTHING = {"tp": 2, "dp": 2, "ep": 2} | OVERLAP


@needs_gpu
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tp": 2}),
        ("qwen3_moe", {"tp": 2, "ep": 2}),
        ("qwen3_moe", {"tp": 2, "dp": 2}),
        ("qwen3_moe", EVERYTHING),
        ("deepseek_v32", EVERYTHING),
        ("qwen3_moe", {"tp": 2, "cpu_experts": True}),
    ],
    ids=str,
)
def test_two_ranks(tmp_path, family, layout):
    """With one GPU, they share it and use Gloo."""
    check_layout(save(tiny_model(family), tmp_path), FLAGS, layout)


@needs_gpu
def test_two_ranks_that_speculate(tmp_path):
    RandomHead(target := tiny_model("deepseek_v3"), "mtp").save_into(save(target, tmp_path))
    flags = FLAGS | {"speculative": "mtp", "speculative_adaptive": False, "speculative_steps": 3}
    flags |= {"speculative_topk": 3, "speculative_tokens": 16}  # enough to split a verification
    assert check_layout(tmp_path, flags, EVERYTHING)[1].verified


class WithDpSync(Ranks):
    replicas = 2  # so that passes are agreed on, although nobody else is there


@pytest.mark.parametrize("form", [on_gpu("all-reduce"), on_gpu("gather"), on_gpu("all-to-all")])
def test_nccl_in_graphs_at_world_size_one(tmp_path, form):
    save(tiny_model("qwen3_moe", mlp_only_layers=[0]), tmp_path)
    checkpoint, settings = open_checkpoint(str(tmp_path)), EngineSettings(**FLAGS)
    ops, rendezvous = open_backend(settings, checkpoint), Rendezvous.open(1)
    interleaver = Interleaver()
    comm = rendezvous.nccl("world", rendezvous.world, deterministic=False)
    world = ProcessGroup(ops, comm, rendezvous.gloo("hosts", rendezvous.world))
    mlp = Transport(world) if form == "all-reduce" else Gather(world, comm)
    experts = AllToAll(world, comm, 1, interleaver.pause) if form == "all-to-all" else mlp
    ranks = WithDpSync(world, world, mlp, experts, interleave=interleaver.run)
    ops.host_callback = None  # which would break a graph in two
    answers = busy_day(Engine(checkpoint, settings, ops, ranks), 150)
    gc.collect()  # NCCL cannot end while a graph still uses it
    assert_same_answers(answers, busy_day(open_engine(tmp_path, **FLAGS), 150))


@pytest.mark.parametrize(
    "kind", ["granitemoeshared", *map(on_gpu, ["awq", "deepseek_v3", "gpt_oss"])]
)
def test_cpu_experts_match_the_gpus(tmp_path, kind):
    if kind == "awq":
        quantized_checkpoint(tmp_path, SCHEMES["awq"], "qwen3_moe")
    else:
        save(tiny_model(kind, **{} if HAS_GPU else {"num_hidden_layers": 1}), tmp_path)

    def answers(engine):
        short = {"max_tokens": 2, "seed": 0, "logprobs": 3}
        return busy_day(engine) if HAS_GPU else run(engine, [random_prompt(3)], **short)

    engine = open_engine(tmp_path, **FLAGS, cpu_experts=True)
    assert engine.ops.moe.host.packer.nbytes > 0
    assert_same_answers(answers(engine), answers(open_engine(tmp_path, **FLAGS)))


def test_cpu_experts_in_16_bits(tmp_path):
    save(tiny_model("granitemoeshared", num_hidden_layers=1), tmp_path)

    def scores(**flags):
        engine = open_engine(tmp_path, **FLAGS | {"dtype": HALF}, **flags)
        (answer,) = run(engine, [random_prompt(8)], max_tokens=1, prompt_logprobs=0)
        return np.array([row.logprob for row in answer.prompt_logprobs])

    np.testing.assert_allclose(scores(cpu_experts=True), scores(), rtol=0, atol=0.1)


@needs_gpu
def test_cpu_experts_never_reach_the_gpu(tmp_path):
    save(
        tiny_model("mixtral", intermediate_size=8192, hidden_size=512, num_local_experts=16),
        tmp_path,
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    flags = FLAGS | {"dtype": "bfloat16", "quantization": "int4", "max_num_seqs": 4}
    engine = open_engine(tmp_path, **flags, cpu_experts=True)
    assert torch.cuda.max_memory_allocated() - before < engine.ops.moe.host.packer.nbytes / 3
    assert len(run(engine, [random_prompt(40)], max_tokens=5)[0].tokens) == 5
