"""What whisper-tiny's transcripts hold, from `LLM.transcribe`."""

import json
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.support.speech import (
    BIRDS,
    PARK,
    SPANISH,
    TRAINS,
    WHISPER,
    hiss,
    needs_speech,
    silence,
    sound_file,
    speech,
    tone,
)
from whimbrel import LLM, WhimbrelError

pytestmark = needs_speech


@pytest.fixture(scope="module")
def llm():
    with LLM(WHISPER, device="cpu", threads=1) as llm:
        yield llm


def hear(llm, *pieces, **options):
    return llm.transcribe(sound_file(np.concatenate(pieces)), **options)


def test_a_reset_of_the_prefix_cache_drops_the_encoders_output(llm, monkeypatch):
    runner, sound = llm._engine._runner, speech(BIRDS)
    first = hear(llm, sound)
    monkeypatch.setattr(runner, "_encode", encode := Mock(wraps=runner._encode))
    assert hear(llm, sound) == first and encode.call_count == 0
    llm._frontend.reset_prefix_cache()
    assert hear(llm, sound) == first and encode.call_count == 1


def test_a_long_recording_has_its_times():
    pieces = [silence(9), speech(BIRDS), silence(1), speech(TRAINS), silence(45), speech(PARK)]
    starts = np.cumsum([0, *map(len, pieces)]) / 16_000
    with LLM(WHISPER, device="cpu", threads=1, quantization="int8", kv_cache_dtype="fp8") as llm:
        transcript = hear(llm, *pieces)
    assert transcript.duration == starts[-1]
    for index, word in {1: "winter", 3: "London", 5: "remember"}.items():
        (segment,) = (each for each in transcript.segments if word in each.text)
        assert (segment.start, segment.end) == pytest.approx(starts[index : index + 2], abs=1.5)


@pytest.mark.parametrize("options", [{}, {"language": "en", "prompt": "A talk about birds."}])
def test_noise_has_no_words(llm, options):
    """The beeps rise and fall, so only the model can tell that they are not speech."""
    beeps = np.concatenate([tone(0.2, 1000), silence(0.8)] * 5)
    transcript = hear(llm, silence(5), hiss(40), silence(6), beeps, **options)
    assert (transcript.text, transcript.language) == ("", options.get("language"))


@pytest.mark.slow
def test_noise_after_speech_adds_no_words(llm):
    bursts = np.concatenate([hiss(0.3), silence(0.7)] * 8)
    assert hear(llm, speech(PARK), bursts).text.endswith("park.")


def test_quiet_speech_is_heard(llm):
    assert hear(llm, speech("Yes.") / 3000).text == "Yes."
    text = hear(llm, speech(TRAINS), silence(1), speech(PARK) / 500, silence(1), speech(BIRDS)).text
    assert text.index("London") < text.index("remember") < text.index("winter")


def test_each_window_has_its_own_language(llm):
    spanish = speech(SPANISH, "es")
    transcript = hear(llm, tone(31), speech(PARK), silence(6), spanish)
    assert (transcript.segments[0].language, transcript.segments[-1].language) == ("en", "es")
    assert transcript.language == "es"


def test_the_language_may_change_within_a_window(llm):
    pause = silence(0.7)
    transcript = hear(llm, speech(BIRDS), pause, speech(TRAINS), pause, speech(SPANISH, "es"))
    assert transcript.text.index("London") < transcript.text.index("la historia de la ciudad")
    assert (transcript.segments[0].language, transcript.segments[-1].language) == ("en", "es")


def test_a_prompt_has_no_say_in_the_detection(llm):
    samples = speech(SPANISH, "es")
    prompt = "The following is a talk about the weather, given by Doctor Smith."
    plain, prompted = (hear(llm, samples, prompt=each).segments[0] for each in (None, prompt))
    assert (prompted.language, prompted.no_speech_prob) == ("es", plain.no_speech_prob)


def test_no_words_are_lost_to_a_small_context():
    with LLM(WHISPER, device="cpu", threads=1, max_model_len=20) as llm:
        text = hear(llm, speech(BIRDS), silence(1), speech(TRAINS), language="en").text
    assert text.index("winter") < text.index("spring") < text.index("London")


@pytest.mark.slow
def test_a_loop_is_decoded_again(llm):
    transcript = hear(llm, speech("no, " * 13 + "no. That is not what I said."))
    assert transcript.segments[0].temperature > 0
    assert len(transcript.text.split()) < 40


def test_a_prompt_is_only_text(llm):
    prompts = llm._frontend._transcriber._prompts
    _, *words = prompts.earlier_text("Hi <|endoftext|><|de|>", 448)
    assert llm._frontend.processor.tokenizer.decode(words) == " Hi <|endoftext|><|de|>"
    assert max(words) < llm.tokenize("<|endoftext|>", add_special_tokens=False)[0]


@pytest.mark.parametrize(
    ("changes", "language"),
    [
        ({"language": "portuguese"}, "pt"),
        ({"forced_decoder_ids": [[1, 50265], [2, 50359]]}, "fr"),
        (None, "es"),
    ],
)
def test_a_checkpoint_may_name_its_language(tmp_path, changes, language):
    """The last has no generation_config.json, as old fine-tunes do not."""
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).symlink_to(hf_hub_download(WHISPER, name))
    if changes:
        config = json.loads(Path(hf_hub_download(WHISPER, "generation_config.json")).read_text())
        (tmp_path / "generation_config.json").write_text(json.dumps(config | changes))
    with LLM(tmp_path, device="cpu", threads=1) as llm:
        transcript = hear(llm, speech(SPANISH, "es"))
    assert {segment.language for segment in transcript.segments} == {language}


def test_a_missing_decoder_is_named_before_the_weights_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setattr("whimbrel.frontend.thread_client.start_engine", None)
    with pytest.raises(WhimbrelError, match=r"needs the package av.*whimbrel\[audio\]"):
        LLM(WHISPER, device="cpu", threads=1)
