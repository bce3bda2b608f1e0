"""Transcription and speculation, through the official client."""

import openai
import pytest

from tests.support import toy
from tests.support.serving import serving


def test_a_text_model_takes_no_audio(smol):
    with pytest.raises(openai.BadRequestError, match="takes no audio"):
        smol.openai.audio.transcriptions.create(model="m", file=("a.wav", b"RIFF"))


def test_speculation_changes_no_reply(smol):
    flags = (
        "--max-model-len=1024",
        "--quantization=int8",
        "--speculative=ngram",
        "--no-speculative-adaptive",
    )
    prompt = "red green blue cyan pink, " * 4
    requests = [{"stop": [stop]} for stop in ("lue", "n pi", ", red")]
    requests.append({"structured_outputs": {"regex": "( ?(red|green|blue|grey))+"}})
    with serving(toy.SMOLLM, *flags) as server:
        for fields in requests:
            ours, plain = (
                each.post(
                    "/v1/completions",
                    prompt=prompt,
                    max_tokens=14,
                    temperature=0,
                    logprobs=2,
                    **fields,
                )
                for each in (server, smol)
            )
            assert ours["choices"] == plain["choices"]
            assert ours["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
        assert server.metric("speculative_accept_length") > 2
