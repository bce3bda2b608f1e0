"""Images through each API's own client, and through `generate`."""

import openai
import pytest

from tests.support.serving import serving, whimbrel
from tests.support.vision import CLOSE, IMAGE, OPEN, TOKENIZER, asking, data_url, encoded, picture
from whimbrel import SamplingParams

WIDE, TALL = picture(64, 32), picture(16, 48, seed=1)
GREEDY = {"model": "m", "temperature": 0}


@pytest.fixture(scope="module")
def server(vision):
    flags = "--threads=1", "--dtype=float32", "--device=cpu", "--limit-mm-per-prompt.image=2"
    hosts = "--allowed-media-domains", "one.invalid", "two.invalid"
    with serving(vision("qwen3_vl").folder, *hosts, *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def expected(vision):
    with vision("qwen3_vl").open() as llm:
        params = SamplingParams(temperature=0, max_tokens=16)
        return llm.chat(asking(WIDE, TALL, "Which?"), params, use_tqdm=False)[0].outputs[0].text


def part(image):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def block(image):
    data = data_url(image).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_every_api_gives_the_same_answer(server, expected):
    question = {"type": "text", "text": "Which?"}
    messages = user(part(WIDE), part(TALL), question)
    reply = server.openai.chat.completions.create(messages=messages, max_tokens=16, n=2, **GREEDY)
    assert [choice.message.content for choice in reply.choices] == [expected] * 2

    inputs = [{"type": "input_image", "image_url": data_url(it)} for it in (WIDE, TALL)]
    items = user(*inputs, question | {"type": "input_text"})
    response = server.openai.responses.create(input=items, max_output_tokens=16, **GREEDY)
    assert response.output_text == expected

    body = {"model": "m", "messages": user(block(WIDE), block(TALL), question)}
    message = server.anthropic.messages.create(**body, max_tokens=16, extra_body=GREEDY)
    assert message.content[0].text == expected
    assert server.anthropic.messages.count_tokens(**body).input_tokens == reply.usage.prompt_tokens

    fields = {"options": {"temperature": 0, "num_predict": 16}}
    asked = {"role": "user", "content": "Which?", "images": [encoded(WIDE), encoded(TALL)]}
    assert server.ollama.chat("m", [asked], **fields).message.content == expected
    generated = server.ollama.generate("m", "Which?", images=asked["images"], **fields)
    assert generated.response == expected and "vision" in server.ollama.show("m").capabilities


def test_images_follow_their_tool_results_into_the_order_of_the_calls(server):
    calls = [
        {"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
        for id in "ab"
    ]
    results = [
        {"role": "tool", "tool_call_id": id, "content": [{"type": "text", "text": id}, part(image)]}
        for id, image in (("b", TALL), ("a", WIDE))
    ]
    messages = [{"role": "user", "content": IMAGE}, {"role": "assistant", "tool_calls": calls}]
    tokens = server.post("/tokenize", messages=messages + results)["tokens"]
    text = TOKENIZER.decode(tokens, skip_special_tokens=False)
    assert f"tool:a{OPEN}{IMAGE * 32}{CLOSE}</s>tool:b{OPEN}{IMAGE * 12}{CLOSE}" in text
    assert tokens.count(TOKENIZER.token_to_id(IMAGE)) == 44  # what the user typed stays text


def test_a_bad_image_fails_its_request_by_name(server):
    for images, reason in [
        ([WIDE, b"text"], "image 2 is not a PNG"),
        ([WIDE] * 3, "3 images; the limit is 2"),
        ([picture(402, 2)], "200 times the other"),
        ([f"{server.url}/health"], "'127.0.0.1', which --allowed-media-domains does not name"),
        (["picture.png"], "needs a data URL"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            server.openai.chat.completions.create(messages=user(*map(part, images)), **GREEDY)


@pytest.mark.slow
def test_generate_takes_files(vision, expected, tmp_path):
    flags = ["--temperature=0", "--max-tokens=16", "--dtype=float32", "--device=cpu"]
    for index, image in enumerate([WIDE, TALL]):
        (tmp_path / f"{index}.png").write_bytes(encoded(image))
        flags += ["--image", tmp_path / f"{index}.png"]
    result = whimbrel("generate", vision("qwen3_vl").folder, *flags, "Which?")
    assert result.returncode == 0, result.stderr
    assert [it for it in result.stdout if it.isalnum()] == [it for it in expected if it.isalnum()]
