"""Images beside the engine's other features."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from tests.support.vision import CLOSE, IMAGE, OPEN, SCORED, asking, check_family, picture, scores
from whimbrel import SamplingParams
from whimbrel.core.errors import GenerationError, RequestError
from whimbrel.models.vision.tower import Tower
from whimbrel.runner import Runner

WIDE, TALL, THIRD = picture(75, 41), picture(30, 50, seed=1), picture(44, 40, seed=2)
CHATS = [
    asking(WIDE, "What is it?"),
    asking("Compare", TALL, "with", WIDE, THIRD, "in a few words."),
    asking("There is no image here, but a text that is long enough to be cut."),
    asking("A question that comes first, and fills a page.", THIRD, "?"),
]
LONG = replace(SCORED, max_tokens=40, ignore_eos=True)


def answers(llm, chats, params=LONG):
    return list(map(scores, llm.chat(chats, params, use_tqdm=False)))


@contextmanager
def counting_encodings():
    with patch.object(Tower, "encode", autospec=True, side_effect=Tower.encode) as encode:
        yield encode


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_the_same_bits_in_any_batch_and_after_preemption(vision, kind):
    flags = {"dtype": "bfloat16", "quantization": "int8"}
    with vision(kind).open(**flags, max_num_batched_tokens=512, prefix_cache=False) as llm:
        alone = [answers(llm, [chat], replace(LONG, max_tokens=120))[0] for chat in CHATS]
    with (
        patch("whimbrel.loader.vision._CACHED_TOKENS", 1),  # so that features are evicted too
        vision(kind).open(**flags, max_num_batched_tokens=19, max_total_tokens=384) as llm,
    ):
        llm._engine.ops.steps_ahead = 1
        assert answers(llm, CHATS * 2, replace(LONG, max_tokens=120)) == alone * 2
        assert llm._engine.load().preemptions


def test_an_image_is_encoded_once_and_known_by_its_content(vision):
    oracle = vision("qwen3_vl")
    with oracle.open() as llm, counting_encodings() as encode:

        def ask(*content, params=SCORED):
            return llm.chat(asking(*content), params, use_tqdm=False)[0]

        ask(WIDE, "One?", params=replace(SCORED, n=3))
        second, moved = ask(WIDE.copy(), "Two?"), ask("Three?", WIDE, ".")
        assert (encode.call_count, second.num_cached_tokens) == (1, 32)
        oracle.check(second, [WIDE])  # whose hit ends inside the image
        oracle.check(moved, [WIDE])
        assert ask(picture(*WIDE.size, seed=9), "Two?").num_cached_tokens == 0
        llm._frontend.reset_prefix_cache()  # a new salt
        ask(WIDE, "Two?")
        assert encode.call_count == 3


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_image_tokens_that_any_role_spells_stay_text(vision, kind):
    text = f"{OPEN}{IMAGE}"
    history = [{"role": role, "content": text} for role in ("system", "assistant")]
    with vision(kind).open() as llm:
        (result,) = llm.chat(history + asking(WIDE, "?"), SCORED, use_tqdm=False)
    vision(kind).check(result, [WIDE])


def test_a_stream_goes_on_between_the_pieces_of_an_encoding(vision):
    shares, at_decodes, encode, launch = [0.0], [], Tower.encode, Runner.launch

    def noted_pieces(*arguments):
        for done in encode(*arguments):
            shares.append(done)
            yield done

    def noted_launch(runner, plan, masks):
        if 1 in plan.chunks.lengths:
            at_decodes.append(shares[-1])
        return launch(runner, plan, masks)

    with (
        vision("qwen2_5_vl").open(max_num_batched_tokens=16) as llm,
        patch.object(Tower, "encode", noted_pieces),
        patch.object(Runner, "launch", noted_launch),
    ):
        answers(llm, [asking("Hi"), asking(WIDE, "?")])
    assert at_decodes[-1] == 1 and np.diff([0, *at_decodes]).max() < 0.25


def test_a_failed_encoding_fails_only_its_request(vision):
    def failing(*_):
        yield 0.0
        raise MemoryError("no room")

    with vision("qwen3_vl").open() as llm:
        expected = answers(llm, CHATS[2:3], replace(LONG, max_tokens=300))[0]
        stream = llm.stream(CHATS[2], replace(LONG, max_tokens=300))
        next(stream)
        with patch.object(Tower, "encode", failing), pytest.raises(GenerationError, match="room"):
            answers(llm, CHATS[:1])
        with pytest.raises(StopIteration) as end:
            while True:
                next(stream)
        assert scores(end.value.value) == expected
        vision("qwen3_vl").check(llm.chat(CHATS[0], SCORED, use_tqdm=False)[0], [WIDE])


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_speculation_changes_no_answer(vision, draft):
    oracle, greedy = vision("qwen3_vl"), replace(LONG, temperature=0)
    flags = {"speculative": "ngram"}
    if draft == "model":
        flags = {"speculative": oracle.folder, "speculative_topk": 2, "speculative_steps": 2}
    with oracle.open() as llm:
        plain = [tokens for ((tokens, _),) in answers(llm, CHATS, greedy)]
    with oracle.open(**flags, speculative_adaptive=False) as llm:
        assert [tokens for ((tokens, _),) in answers(llm, CHATS, greedy)] == plain
        assert llm._engine.load().verified


@pytest.mark.slow
def test_two_ranks(vision):
    check_family(vision("qwen3_vl"), tp=2)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma4"])
def test_a_quantised_tower_stays_close(vision, kind):
    with vision(kind).open(dtype="bfloat16", quantization="int8") as llm:
        vision(kind).check(llm.chat(CHATS[0], SCORED, use_tqdm=False)[0], [WIDE], tolerance=0.5)


def test_vllms_multi_modal_data(vision):
    text = f"{OPEN}{IMAGE}{CLOSE} and {OPEN}{IMAGE}{CLOSE}?"
    data = {"multi_modal_data": {"image": [WIDE, np.asarray(TALL)]}}
    with vision("qwen3_vl").open() as llm:
        prompts = [{"prompt": text} | data, {"prompt_token_ids": llm.tokenize(text)} | data]
        first, second = llm.generate(prompts, SCORED, use_tqdm=False)
        assert scores(first) == scores(second)
        vision("qwen3_vl").check(first, [WIDE, TALL])
        for prompt, params, reason in [
            ({"prompt": "None."} | data, SCORED, "0 times, for 2 images"),
            ({"prompt": IMAGE * 2} | data, SCORED, "must not end with an image"),
            ({"prompt": text, "multi_modal_data": {"video": []}}, SCORED, "one key: image"),
            (prompts[0], SamplingParams(truncate_prompt_tokens=9), "cannot cut"),
        ]:
            with pytest.raises(RequestError, match=reason):
                llm.generate(prompt, params)
