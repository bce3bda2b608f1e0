"""Completions and chat on a real model, through OpenAI's client."""

import math
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pytest
import transformers

from tests.support import toy

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

HELLO = [{"role": "user", "content": "Which birds migrate?"}]


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoTokenizer.from_pretrained(toy.SMOLLM)


@pytest.fixture
def force(reference):
    return lambda *words: dict.fromkeys(reference.encode("".join(words)), 100)


def send(create, stream=False, **fields):
    """Greedy and short by default. A stream comes back as the list of its chunks."""
    reply = create(stream=stream, extra_body={"temperature": 0, "max_tokens": 6} | fields)
    return list(reply) if stream else reply


@pytest.fixture
def complete(smol):
    return partial(send, partial(smol.openai.completions.create, model="m", prompt="A bird that"))


@pytest.fixture
def chat(smol):
    return partial(send, partial(smol.openai.chat.completions.create, model="m", messages=HELLO))


@pytest.fixture(params=["complete", "chat"])
def ask(request):
    return request.getfixturevalue(request.param)


def parts(reply):
    return [it for chunk in (reply if isinstance(reply, list) else [reply]) for it in chunk.choices]


def endings(reply):
    """The text and finish reason of each choice. Nothing may follow a finish reason."""
    found = {}
    for part in parts(reply):
        text, reason = found.get(part.index, ("", None))
        assert reason is None
        message = getattr(part, "delta", None) or getattr(part, "message", None)
        more = message.content or "" if message else part.text
        found[part.index] = text + more, part.finish_reason
    return [found[index] for index in range(len(found))]


def fresh(count):
    return random.SystemRandom().choices(range(1000, 2000), k=count)


def test_the_model_is_listed(smol):
    (entry,) = smol.openai.models.list()
    assert (entry.id, entry.max_model_len) == ("m", 1024)
    assert smol.openai.models.retrieve("m") == entry
    with pytest.raises(openai.NotFoundError, match="other"):
        smol.openai.completions.create(model="other", prompt="Hi")


def test_an_answer_makes_sense(chat):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = chat(messages=question, max_tokens=None, max_completion_tokens=12)
    assert "Paris" in reply.choices[0].message.content


def test_tokens_are_those_of_transformers(smol, reference, chat, complete):
    text = " Curlews, 3 of them —\n\tnaïve 🐦 "
    ids = smol.post("/tokenize", prompt=text)["tokens"]
    assert ids == reference.encode(text)
    assert smol.post("/detokenize", tokens=ids) == {"prompt": text}
    ids = reference.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert smol.post("/tokenize", messages=HELLO)["tokens"] == ids
    reply = chat()
    assert reply.usage.prompt_tokens == len(ids)
    assert endings(reply) == endings(complete(prompt=ids))


def test_a_stream_joins_to_the_whole_answer(ask):
    fields = {"n": 3, "temperature": 9, "seed": 4, "stop": ["ing"], "return_token_ids": True}
    whole = ask(**fields)
    *chunks, last = ask(stream=True, stream_options={"include_usage": True}, **fields)
    assert endings(chunks) == endings(whole)
    assert len(set(endings(whole))) == 3
    for choice in whole.choices:
        streamed = [id for it in parts(chunks) if it.index == choice.index for id in it.token_ids]
        assert streamed == choice.token_ids
    assert {chunk.id for chunk in chunks} == {last.id}
    assert not last.choices and not any(chunk.usage for chunk in chunks)
    assert last.usage.completion_tokens == sum(len(it.token_ids) for it in whole.choices)
    assert last.usage.prompt_tokens == ask().usage.prompt_tokens  # once, whatever n is


def test_a_chat_stream_names_its_role_first_and_ends_with_done(smol, chat):
    assert chat(stream=True)[0].choices[0].delta.role == "assistant"
    reply = smol.call("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1, "stream": True})
    assert reply.getheader("content-type").startswith("text/event-stream")
    assert reply.data.endswith(b"\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings(ask, force, stream):
    request = partial(ask, stream=stream, logit_bias=force(" bird"), max_tokens=4)
    assert endings(request(stop="rd bird b")) == [(" bi", "stop")]
    assert endings(request(stop=["bird bath"])) == [(" bird" * 4, "length")]


def test_stop_tokens(ask, force):
    assert endings(ask(logit_bias=force("<|im_end|>"))) == [("", "stop")]
    assert ask(logit_bias=force("<|im_end|>"), ignore_eos=True).usage.completion_tokens == 6
    assert endings(ask(logit_bias=force(" bird"), stop_token_ids=[*force(" bird")])) == [
        ("", "stop")
    ]


def test_a_list_of_prompts(complete, reference):
    prompts = ["One, two,", "North, south,"]
    alone = [endings(complete(prompt=prompt))[0] for prompt in prompts]
    for given in (prompts, list(map(reference.encode, prompts))):
        assert endings(complete(prompt=given, n=2)) == [alone[0], alone[0], alone[1], alone[1]]


@pytest.mark.parametrize("strictest", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_filters_can_make_sampling_greedy(complete, strictest):
    hot = partial(complete, temperature=3, seed=2)
    assert endings(hot(**strictest)) == endings(complete()) != endings(hot())


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs_are_taken_before_the_bias(chat, force, stream):
    reply = chat(stream=stream, logprobs=True, top_logprobs=4, logit_bias=force(" oak"))
    entries = [entry for part in parts(reply) for entry in part.logprobs.content]
    assert [(it.token, bytes(it.bytes)) for it in entries] == [(" oak", b" oak")] * 6
    top = [each.logprob for each in entries[0].top_logprobs]
    assert len(top) == 4 and top == sorted(top, reverse=True)
    assert entries[0].logprob < top[-1] and 0.1 < sum(map(math.exp, top)) <= 1


def test_echo_scores_a_prompt(complete):
    request = partial(complete, prompt="The tide is out", echo=True, logprobs=2)
    (scored,), (continued,) = request(max_tokens=0).choices, request(max_tokens=2).choices
    assert scored.text == "The tide is out"
    assert scored.logprobs.tokens == ["The", " tide", " is", " out"]
    assert scored.logprobs.text_offset == [0, 3, 8, 11]
    assert scored.logprobs.token_logprobs[0] is scored.logprobs.top_logprobs[0] is None
    assert continued.logprobs.token_logprobs[:4] == scored.logprobs.token_logprobs
    assert "".join(continued.logprobs.tokens) == continued.text
    assert continued.logprobs.text_offset[4] == len(scored.text)


def test_a_turn_can_be_continued(chat):
    opening = {"role": "assistant", "content": "Monday, Tuesday, Wednesday,"}
    reply = chat(messages=[*HELLO, opening], continue_final_message=True, max_tokens=1)
    assert reply.choices[0].message.content == " Thursday"


def test_the_cache_is_reported_and_changes_no_bit(complete):
    request = partial(complete, prompt=fresh(150), logprobs=2)
    cold, warm, salted = request(), request(), request(cache_salt="mine")
    hits = [it.usage.prompt_tokens_details.cached_tokens for it in (cold, warm, salted)]
    assert hits[0] == hits[2] == 0 and 150 - 64 <= hits[1] < 150
    assert cold.choices == warm.choices == salted.choices
    assert complete(prompt=fresh(150), n=3).usage.prompt_tokens_details.cached_tokens == 0


def test_a_crowd_changes_no_bit(complete):
    def choices(prompt):
        return complete(prompt=prompt, logprobs=1, echo=True).choices

    prompts = [fresh(4 + 7 * index) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(choices, prompts))
    assert together == list(map(choices, prompts))


def test_the_context_limit(babbler):
    create = partial(babbler.openai.completions.create, model="m", prompt=[7] * 4090)
    for limit in (6, None):
        assert send(create, max_tokens=limit, ignore_eos=True).usage.total_tokens == 4096
    with pytest.raises(openai.BadRequestError, match=r"4090.*4097.*4096") as refusal:
        send(create, stream=True, max_tokens=7)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "max_tokens")
    with pytest.raises(openai.BadRequestError, match="far past") as refusal:
        send(create, prompt="a word " * 100_000)
    assert refusal.value.code == "context_length_exceeded"


def test_the_example(smol):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "clients.py", smol.url]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(word in said for word in ("Paris", "City(name=", "show_on_map"))
