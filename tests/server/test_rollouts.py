"""What a trainer does over HTTP."""

import json

import pytest

from tests.support.rollouts import PROMPT, fresh
from tests.support.serving import serving
from tests.support.tiny import save, tiny_model

# What TRL's client sends with every request.
FROM_TRL = {"repetition_penalty": 1.0, "temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}


@pytest.mark.parametrize("path", ["/sleep", "/wake_up", "/update_weights_from_disk"])
def test_the_routes_need_a_flag(babbler, path):
    reply = babbler.call(path, {"model_path": "."})
    assert reply.status == 404
    assert b"needs serve --" in reply.data


def test_new_weights_and_sleep(tmp_path):
    old, new = (save(tiny_model("llama", seed), tmp_path / str(seed)) for seed in (0, 1))
    body = {"prompt": PROMPT, "max_tokens": 4, "seed": 1, "return_token_ids": True}
    flags = "--allow-weight-updates", "--enable-sleep-mode", "--threads=1", "--device=cpu"
    with serving(old, *flags) as server:

        def tokens():
            return server.post("/v1/completions", **body)["choices"][0]["token_ids"]

        assert server.call("/update_weights_from_disk", {"model_path": str(tmp_path)}).status == 400
        assert server.call("/sleep?level=3", {}).status == 400
        assert tokens() == fresh(old)[0]
        server.post("/sleep?level=2")
        assert json.loads(server.call("/is_sleeping").data) == {"is_sleeping": True}
        assert server.call("/v1/completions", body).status == 503
        assert server.call("/health").status == 200
        server.post("/wake_up?tags=weights")
        server.post("/update_weights_from_disk", model_path=str(new))
        server.post("/wake_up")
        assert tokens() == fresh(new)[0]
        assert "Traceback" not in server.log


def test_tokens_in_and_out(babbler):
    fields = {"max_tokens": 2, "return_token_ids": True, "return_tokens_as_token_ids": True}
    prompts = [[1 + at % 200, 2] for at in range(256)]
    reply = babbler.post("/v1/completions", prompt=prompts, n=8, logprobs=0, **fields, **FROM_TRL)
    assert [it["prompt_token_ids"] for it in reply["choices"][::8]] == prompts
    for choice in reply["choices"]:
        assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in choice["token_ids"]]

    messages = [{"role": "user", "content": "Hi"}]
    chat = babbler.post("/v1/chat/completions", messages=messages, **fields, **FROM_TRL)
    assert chat["prompt_token_ids"] == babbler.post("/tokenize", messages=messages)["tokens"]
    body = {"messages": messages, "stream": True, **fields}
    first = babbler.call("/v1/chat/completions", body).data.partition(b"data:")[2].splitlines()[0]
    assert json.loads(first)["prompt_token_ids"] == chat["prompt_token_ids"]
