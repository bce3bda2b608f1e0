"""A hybrid's prefix cache hits in chats as far as that of a model with attention alone would."""

import string

import pytest

from tests.support import toy
from tests.support.serving import serving
from tests.support.tiny import HYBRID, save, tiny_model
from whimbrel import LLM, SamplingParams
from whimbrel.checkpoint import open_checkpoint
from whimbrel.frontend.borders import shared_length
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Chat

PAGE = 32
TOKENIZER = toy.byte_tokenizer()
LETTERS = {TOKENIZER.token_to_id(letter): 100 for letter in string.ascii_letters}  # which decode
TURNS = "{% for m in messages %}{{ m.role }}: BODY</s>{% endfor %}assistant: "
KEEPS_REASONING = TURNS.replace("BODY", "{{ m.content }}")
DROPS_REASONING = TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}") + "<think>"


def says(role, content):
    return {"role": role, "content": content}


def question(letter, length):
    return says("user", letter * length)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny_model(HYBRID, vocab_size=TOKENIZER.get_vocab_size())
    folder = save(model, tmp_path_factory.mktemp("hybrid"))
    TOKENIZER.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("speculative", [None, "ngram"])
@pytest.mark.parametrize("template", [KEEPS_REASONING, DROPS_REASONING], ids=["keeps", "drops"])
def test_turns_and_users(folder, template, speculative, n):
    params = SamplingParams(max_tokens=70, n=n, seed=0, logit_bias=LETTERS)
    flags = {"speculative": speculative, "speculative_adaptive": False}
    llm, seen = LLM(folder, chat_template=template, device="cpu", **flags), [[]]

    def answer(messages):
        (result,) = llm.chat(messages, params)
        prompt = result.prompt_token_ids
        shared = max(shared_length(prompt[:-1], each) for each in seen)
        assert result.num_cached_tokens == shared // PAGE * PAGE
        seen.extend(prompt + choice.token_ids[:-1] for choice in result.outputs)
        reasoned = "</think>" + "Done." * 9 if template == DROPS_REASONING else ""
        return says("assistant", result.outputs[-1].text + reasoned), result.num_cached_tokens

    for shift in range(0, PAGE, 3):  # so that borders fall before, on and after a page's end
        system = says("system", string.ascii_letters[shift] * (100 + shift))
        chat, hits = [system], []
        for turn in range(3):
            chat.append(question("abc"[turn], 40 + shift // 2))
            reply, hit = answer(chat)
            chat, hits = [*chat, reply], [*hits, hit]
        assert hits[0] < hits[1] < hits[2]
        assert answer([system, question("z", 80)])[1] >= 96
        assert answer([*chat[:-2], question("y", 5)])[1] >= hits[2]


def test_through_the_server(folder, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(KEEPS_REASONING)
    bias = {str(token): value for token, value in LETTERS.items()}
    with serving(folder, "--device=cpu", "--chat-template", template) as server:

        def ask(*messages):
            reply = server.openai.chat.completions.create(
                model="m", messages=messages, max_tokens=70, n=2, logit_bias=bias
            )
            return says("assistant", reply.choices[1].message.content), reply.usage

        system = says("system", "s" * 150)
        reply, first = ask(system, question("a", 90))
        _, turn = ask(system, question("a", 90), reply, question("b", 90))
        _, user = ask(system, question("c", 90))
    hits = [usage.prompt_tokens_details.cached_tokens for usage in (first, turn, user)]
    assert hits == [0, (first.prompt_tokens + 69) // PAGE * PAGE, 160]


@pytest.mark.parametrize(
    "model", [toy.SMOLLM, "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_borders_in_real_templates(model):
    processor = InputProcessor(open_checkpoint(model, "dummy"))

    def prompt(*messages):
        return processor.chat(Chat(messages=messages), 4096, find_borders=True)

    system, answer = says("system", "Sei kurz, 🐦."), says("assistant", "Hello.")
    history = system, says("user", "Grüß dich"), answer
    own = prompt(*history, last := says("user", "Why?"))
    later = [(system,), history, (*history, last, answer)]
    others = [prompt(*messages, says("user", "Then")).tokens for messages in later]
    assert own.borders == tuple(shared_length(own.tokens, other) for other in others)


def test_a_template_that_refuses_a_later_chat(folder):
    refusal = "{% if messages | length > 2 %}{{ raise_exception('One turn only') }}{% endif %}"
    processor = InputProcessor(open_checkpoint(str(folder)), refusal + KEEPS_REASONING)
    chat = Chat(messages=[says("system", "s"), question("a", 5)])
    assert processor.chat(chat, 99, find_borders=True).borders == (len("system: s.user: "),)
