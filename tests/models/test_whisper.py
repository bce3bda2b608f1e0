"""Real Whisper weights against transformers."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from tests.support.speech import (
    BIRDS,
    PARK,
    SPANISH,
    TRAINS,
    WHISPER,
    needs_speech,
    silence,
    sound_file,
    speech,
)
from whimbrel import LLM, SamplingParams, WhimbrelError
from whimbrel.core.request import Request, TimestampRules, TokenMask
from whimbrel.core.step import Chunks, StepPlan
from whimbrel.engine.constraints import MaskSchedule
from whimbrel.media.spectrogram import log_mel
from whimbrel.media.windows import Recording
from whimbrel.runner.timestamps import timestamp_masks

pytestmark = needs_speech


@pytest.fixture(scope="module")
def llm():
    with LLM(WHISPER, device="cpu", dtype="float32", threads=1) as llm:
        yield llm


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram(bins):
    extract = transformers.WhisperFeatureExtractor(feature_size=bins)
    expected = extract(speech(BIRDS), sampling_rate=16_000).input_features[0].T
    np.testing.assert_allclose(log_mel(speech(BIRDS), 3000, bins), expected, atol=1e-3)


@pytest.mark.parametrize(
    "name", [WHISPER, pytest.param("openai/whisper-base", marks=pytest.mark.slow)]
)
def test_greedy_tokens_and_timestamps_equal_transformers(name):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    config = model.generation_config
    first_timestamp = config.no_timestamps_token_id + 1
    spoken = [
        np.concatenate([speech(BIRDS), silence(1), speech(TRAINS), silence(0.3), speech(PARK)]),
        np.concatenate([speech(SPANISH, "es"), speech("Muchas gracias a todos.", "es")]),
    ]
    with LLM(name, device="cpu", dtype="float32", threads=1) as llm, ThreadPoolExecutor() as pool:
        transcripts = list(pool.map(llm.transcribe, map(sound_file, spoken)))
    assert [each.language for each in transcripts] == ["en", "es"]
    assert len(transcripts[0].segments) > 1
    for samples, transcript in zip(spoken, transcripts, strict=True):
        heard = Recording(samples, 1500).sound(range(1500))
        features = transformers.WhisperFeatureExtractor()(
            heard, sampling_rate=16_000, return_tensors="pt"
        )
        result = model.generate(**features, return_timestamps=True, return_segments=True)
        expected = result["segments"][0]
        for ours, theirs in zip(transcript.segments, expected, strict=True):
            words = [token for token in theirs["tokens"].tolist() if token < config.eos_token_id]
            times = [(token - first_timestamp) / 50 for token in (ours.tokens[0], ours.tokens[-1])]
            assert ours.tokens[1:-1] == words
            assert times == pytest.approx([float(theirs["start"]), float(theirs["end"])])
            assert (ours.start, ours.end) == (times[0], min(times[1], transcript.duration))

        start = torch.tensor([[config.decoder_start_token_id]])
        with torch.no_grad():
            odds = model(**features, decoder_input_ids=start).logits[0, 0].softmax(-1)
        no_speech = odds[config.no_timestamps_token_id - 1].item()
        assert transcript.segments[0].no_speech_prob == pytest.approx(no_speech, abs=1e-3)


def test_the_timestamp_rules_equal_transformers():
    """Random logits reach states that a trained model would not."""
    end, first, size = 20, 24, 60
    config = transformers.GenerationConfig(
        eos_token_id=end, no_timestamps_token_id=first - 1, max_initial_timestamp_index=5
    )
    theirs = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=0)
    choices = TokenMask([first - 1], only=False, timestamps=TimestampRules(end, first, first + 5))
    request = Request(0, [1], SamplingParams(), mask_schedule=(choices,))
    plan = StepPlan(Chunks.uniform([0], [0], [1]), [request])
    ops, rng = SimpleNamespace(read=lambda array: lambda: array), np.random.default_rng(0)
    forced = 0
    for _ in range(30):
        schedule, tokens = MaskSchedule(request.mask_schedule, size), []
        for _ in range(12):
            logits = rng.normal(0, 2, (1, size)).astype(np.float32)
            masks = {0: schedule.allowed()}
            narrower = timestamp_masks(ops, plan, masks, logits)
            forced += len(narrower)
            flags = np.unpackbits((masks | narrower)[0].view(np.uint8), bitorder="little")[:size]
            expected = theirs(torch.tensor([tokens], dtype=torch.long), torch.tensor(logits))
            assert flags.tolist() == expected[0].isfinite().tolist()
            allowed = np.flatnonzero(flags)
            tokens.append(int(rng.choice(allowed[(allowed <= end) | (allowed >= first)])))
            schedule.accept(tokens[-1])
    assert forced > 10


def test_recordings_share_no_keys(llm):
    """Two recordings with one long prompt must not share its pages, which depend on the audio."""
    prompt = (
        "Good morning to all of you, and welcome to this talk. Last week we looked at how ships "
        "find their way at sea, why the tides turn twice a day, and what a lighthouse keeper did "
        "all night. Today we have two short readings, and after them there will be time for your "
        "questions, and then for a cup of tea."
    )
    options = {"language": "en", "prompt": prompt}
    first, second, again = (
        llm.transcribe(sound_file(speech(t)), **options) for t in (BIRDS, TRAINS, BIRDS)
    )
    with LLM(WHISPER, device="cpu", dtype="float32", threads=1, prefix_cache=False) as fresh:
        assert second == fresh.transcribe(sound_file(speech(TRAINS)), **options)
    assert first == again != second


def test_it_takes_no_text(llm):
    with pytest.raises(WhimbrelError, match="only transcribes"):
        llm.generate("Hello")
