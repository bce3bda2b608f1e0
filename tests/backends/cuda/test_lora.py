"""The LoRA kernels at the sizes where they split and loop, and in a graph."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.gpu import needs_gpu
from tests.support.latent import agree, given, host, numbers
from tests.support.lora import mixed_slots, random_stack, run_all
from tests.support.tiny import save, tiny_model
from whimbrel import LLM, SamplingParams
from whimbrel.ops.activation import SILU
from whimbrel.ops.weights import Dense


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 33])
def test_a_block_takes_several_steps(half, monkeypatch, tokens):
    monkeypatch.setattr("whimbrel.backends.cuda.lora._LONG_STEP", 32)
    agree(half, lambda ops: run_all(ops, tokens, (80, 16), 1100, 64))


@needs_gpu
@pytest.mark.parametrize(("tokens", "rank"), [(1, 16), (16, 16), (256, 16), (1100, 16), (16, 256)])
def test_the_real_sizes(half, tokens, rank):
    agree(half, lambda ops: run_all(ops, tokens, (4096, 1024, 1024), 14336, rank))


@needs_gpu
@pytest.mark.parametrize("tokens", [16, 64])
def test_a_graph_reads_the_slots_and_waits_for_its_inputs(half, tokens):
    ops, width = half, 2048
    weight = ops.linear.pack([Dense((numbers(0, 2 * width, width) / 45).astype(ops.dtype))])
    stack, slots = random_stack(ops, (width, width), width, 16), ops.zeros((tokens,), np.int32)
    first = given(ops, numbers(1, tokens, width))

    def step():
        x = first
        for _ in range(3):
            x = ops.lora.add_and_gate(x, stack, slots, ops.linear.linear(x, weight), SILU)
        return x

    replay = ops.record(step)
    for chosen in mixed_slots(tokens), np.full(tokens, -1, np.int32), mixed_slots(tokens)[::-1]:
        ops.write(slots, chosen)
        np.testing.assert_array_equal(host(ops, replay()).astype("f4"), host(ops, step()))


@pytest.mark.slow
@pytest.mark.usefixtures("interpreter_as_gpu")
def test_a_model_with_adapters(tmp_path):
    """The oracle is the CPU back end, since a machine with a GPU may lack PEFT."""
    model, rng = tiny_model("llama"), np.random.default_rng(0)
    for name, rank in ("a", 4), ("b", 20):
        tensors = {}
        for module, layer in model.named_modules():
            if module.endswith(("proj", "lm_head")):
                rows, columns = layer.weight.shape
                tensors[f"{module}.lora_A.weight"] = rng.normal(0, columns**-0.5, (rank, columns))
                tensors[f"{module}.lora_B.weight"] = rng.normal(0, 0.5 * rank**-0.5, (rows, rank))
        (tmp_path / name).mkdir()
        save_file(tensors, tmp_path / name / "adapter_model.safetensors")
        (tmp_path / name / "adapter_config.json").write_text(
            f'{{"r": {rank}, "lora_alpha": {rank}}}'
        )
    flags = {"dtype": "float32", "max_total_tokens": 1024, "max_num_seqs": 4, "max_loras": 2}
    flags |= {"max_num_batched_tokens": 64, "lora_modules": [f"{x}={tmp_path / x}" for x in "ab"]}
    params = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
    folder, scores = save(model, tmp_path / "base"), []
    for device in "cuda", "cpu":
        with LLM(folder, device=device, **flags) as llm:
            prompts = [list(range(12))] * 3
            results = llm.generate(prompts, params, lora_request=["a", None, "b"], use_tqdm=False)
        scores.append([result.outputs[0].cumulative_logprob for result in results])
    np.testing.assert_allclose(*scores, atol=2e-3)
    assert min(np.diff(sorted(scores[0]))) > 0.02
