"""DFlash drafters propose what transformers' layers compute, and change no answer."""

import pytest
import torch

from tests.support.drafts import RandomBlockHead, first_draft_tokens, unloadable
from tests.support.engine import open_engine, random_prompt, run, run_and_cancel_some
from tests.support.tiny import HYBRID, edit_config, save, tiny_model
from whimbrel import WhimbrelError
from whimbrel.core.request import TokenMask
from whimbrel.models.drafts.dflash import DFlashConfig
from whimbrel.ops.speculation import TreeShape
from whimbrel.runner.speculation.policy import Policy

FIXED = {"device": "cpu", "dtype": "float32", "speculative_adaptive": False}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 1280}
FEW = dict.fromkeys(range(3, 9, 2), 100)  # a bias, after which a random head is often right


@pytest.mark.parametrize(
    ("family", "options", "keys"),
    [
        ("qwen3", {}, {}),
        (HYBRID, {}, {}),
        ("llama", {"attention_bias": True, "rope_parameters": YARN | {"rope_theta": 1e5}}, {}),
        ("llama", {"rules": [(9, True), (None, False)]}, MIXED),
        ("llama", {"rules": [(9, False), (None, False)]}, MIXED | {"is_causal": False}),
        ("llama", {"rules": [(3, False)] * 2}, {"use_swa": True, "swa_window_size": 3}),
        ("llama", {"rules": [(None, True)] * 2}, {"causal": True}),
        ("llama", {"ids": torch.arange(3, 203, 2), "from_anchor": True}, {}),
        (
            "llama",
            {"ids": torch.arange(3, 203, 2), "rules": [(9, False), (None, False)]},
            MIXED | {"sliding_window_non_causal": True},
        ),
    ],
)
def test_draft_tokens(tmp_path, family, options, keys):
    """On a cold prompt in chunks, on a partial cache hit, and after some cycles."""
    target = tiny_model(family, **({} if family == HYBRID else {"num_hidden_layers": 3}))
    head, prompt = RandomBlockHead(target, **options), random_prompt(70)
    flags = {"speculative": head.save(tmp_path / "head", **keys), "max_num_batched_tokens": 50}
    engine, steps = open_engine(save(target, tmp_path), **flags, **FIXED), 5 + head.from_anchor
    for tokens, count in (prompt, 3), ([*prompt[:64], 5, 6], 3), (prompt, 9), ([7], 3):
        (answer,) = run(engine, [tokens], max_tokens=count, temperature=0)
        assert first_draft_tokens(engine) == head.draft_tokens(tokens + answer.tokens[:-1], steps)


def test_all_nodes_of_a_level_get_that_rows_likeliest_tokens(tmp_path):
    head = RandomBlockHead(target := tiny_model("llama", num_hidden_layers=3))
    flags = {"speculative": head.save(tmp_path / "head"), "speculative_topk": 2}
    engine = open_engine(save(target, tmp_path), speculative_steps=3, **flags, **FIXED)
    (answer,) = run(engine, [prompt := random_prompt(9)], max_tokens=2, temperature=0)
    first, second, third = head.logits(prompt + answer.tokens[:1], 3).topk(2).indices.tolist()
    assert first_draft_tokens(engine) == first + 2 * second + 2 * third


@pytest.mark.parametrize(
    ("family", "flags"),
    [("mistral", {}), (HYBRID, {}), ("llama", {"quantization": "int4", "dtype": "auto"})],
)
def test_the_same_bits_amid_hits_preemption_and_cancellation(tmp_path, family, flags):
    target = tiny_model(family, **({} if family == HYBRID else {"num_hidden_layers": 3}))
    head = RandomBlockHead(target, ids=torch.tensor(list(FEW))).save(tmp_path / "head")
    flags = FIXED | flags | {"max_total_tokens": 256, "max_num_batched_tokens": 50}
    plain, engine = (
        open_engine(save(target, tmp_path), speculative=it, **flags) for it in (None, head)
    )
    prompts = [random_prompt(length, length) for length in (100, 30, 31, 1, 29)] * 2
    params = {"max_tokens": 80, "seed": 1, "logprobs": 1, "logit_bias": FEW}
    answers, cancelled = run_and_cancel_some(engine, prompts, **params)
    for id, expected in enumerate(run(plain, prompts, **params)):
        count = len(answers[id].tokens) if id in cancelled else None
        assert answers[id].logprobs == expected.logprobs[:count]
    masks = tuple(TokenMask([3 + step % 3 * 2], only=False) for step in range(50))
    assert run(engine, prompts[2:4], masks, **params) == run(plain, prompts[2:4], masks, **params)
    assert engine.load().preemptions and engine.load().accept_length > 1.1


def test_a_blocks_cost_is_not_taken_to_grow_with_its_depth():
    """A pass that drafts one token for 0.4 of a step would seem to draft 15 for six steps."""
    policy = Policy([TreeShape(depth, 1, depth + 1) for depth in range(1, 16)], 128, one_pass=True)
    for depth in [0] * 3 + [1] * 3:
        policy.note(depth, [depth + 1], 1.4 if depth else 1)
    assert policy.depth(1) > 9


@pytest.mark.parametrize(
    ("layers", "target_layers", "outputs"),
    [(5, 36, [1, 9, 17, 25, 33]), (5, 64, [1, 16, 31, 46, 61]), (1, 36, [18])],
)
def test_default_layers_are_those_that_published_drafters_name(layers, target_layers, outputs):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    own = {"num_hidden_layers": layers, "block_size": 16, "mask_token_id": 0}
    assert DFlashConfig.of(sizes | own).taps(target_layers) == tuple(i + 1 for i in outputs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_target_layers": 36}, "its num_target_layers is 36, but the model has 3"),
        ({"vocab_size": 300}, "its vocab_size is 300, not 203"),
        ({"hidden_size": 32}, "hidden_size of 32, but the model's is 64"),
        ({"target_layer_ids": [0, 2]}, "the output of the model's last layer, which is not"),
        ({"target_layer_ids": [0, 3]}, r"reads layers \[1, 4\]"),
        ({"target_layer_ids": [0]}, r"fc.weight has shape \[64, 128\]"),
        ({"mask_token_id": None}, "missing required field `mask_token_id`"),
        ({"mask_token_id": 203}, "mask_token_id is not among the 203 tokens"),
        ({"block_size": 1}, "block_size"),
        ({"use_swa": True}, "there is no sliding_window"),
        ({"selector_rank": 256}, "selector_rank 256 is not supported"),
        ({"attention_value_scale": 0.612}, "attention_value_scale 0.612 is not supported"),
        ({"num_hidden_layers": 1}, r"layers\.1\."),
    ],
)
def test_one_that_does_not_fit(tmp_path, changes, message):
    target = tiny_model("llama", num_hidden_layers=3)
    head = RandomBlockHead(target).save(tmp_path / "head", **changes)
    with pytest.raises(WhimbrelError, match=f"the draft .*head: .*{message}"):
        open_engine(unloadable(target, tmp_path), speculative=head, device="cpu")


def test_another_kind_of_block_drafter_is_refused_by_name(tmp_path):
    target = tiny_model("llama", num_hidden_layers=3)
    head = RandomBlockHead(target).save(tmp_path / "head")
    edit_config(tmp_path / "head", speculators_model_type="dspark")
    with pytest.raises(WhimbrelError, match="'dspark' is not supported"):
        open_engine(unloadable(target, tmp_path), speculative=head, device="cpu")
