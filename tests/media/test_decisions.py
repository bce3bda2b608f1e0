"""What the transcriber does with each kind of answer. The test plays the model."""

import numpy as np
import pytest

from tests.support.speech import WHISPER, silence, sound_file, tone
from whimbrel import WhimbrelError
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.request import EngineOutput, Limits, TokenLogprobs
from whimbrel.frontend.processor import InputProcessor
from whimbrel.frontend.transcriber import Transcriber

LOOP = " no," * 60
GARBLED = " When osmias"  # the only text that the model is unsure of


@pytest.fixture(scope="module")
def play():
    """Transcribes 10 s of beeps, and returns the transcript and the requests."""
    checkpoint = open_checkpoint(WHISPER, "auto")
    processor = InputProcessor(checkpoint)
    transcriber, limits = Transcriber(checkpoint, processor), Limits(448, 51_865, 4 * 3000 * 80)
    data = sound_file(np.concatenate([tone(0.2), silence(0.2)] * 25))
    token = processor.tokenizer.token_id

    def feed(answer, pieces, language="en", logprob=-0.2, no_speech=0.01, finish="stop"):
        tokens = [token(f"<|{language}|>"), token("<|transcribe|>")]
        for piece in pieces:
            is_text = isinstance(piece, str)
            timestamp = [] if is_text else [token("<|notimestamps|>") + 1 + piece * 50]
            tokens += processor.tokenizer.encode(piece, special=False) if is_text else timestamp
        unsure = processor.tokenizer.encode(GARBLED, special=False) if GARBLED in pieces else []
        tokens += [token("<|endoftext|>")] * (finish == "stop")
        top = [(token("<|nocaptions|>"), np.log(no_speech))]
        logprobs = [TokenLogprobs(it, -1 if it in unsure else logprob, 1, top) for it in tokens]
        answer.feed(EngineOutput(answer.request.id, tokens, 0, logprobs, finish_reason=finish))

    def play(*replies, **options):
        transcript, groups = transcriber.start(data, limits, **options)
        requests = []
        answers = (answer for group in groups for _, answer in group)
        for answer, reply in zip(answers, replies, strict=True):
            feed(answer, **reply)
            requests.append(answer.request)
        return transcript, requests

    return play


def says(*pieces, **details):
    return {"pieces": pieces, **details}


def times(transcript):
    return [(each.start, each.end, each.text.strip()) for each in transcript.segments]


@pytest.mark.parametrize("first", [says(0, " A", 4), says(0, " A", 4, 4, " cut", finish="length")])
def test_the_rest_of_a_window_is_decoded_next_in_its_own_language(play, first):
    transcript, _ = play(first, says(0, " B", 6, language="de"))
    assert times(transcript) == [(0, 4, "A"), (4, 10, "B")]
    assert transcript.language == "de"


@pytest.mark.parametrize(
    ("apart", "text"),
    [
        (says(0, " Buenos días", 4, language="es"), "Buenos días"),
        (says(0, " When was", 4), GARBLED.strip()),
        (says(0, " Buenos", 4, language="es", logprob=-1.2), GARBLED.strip()),
        (says(0, " Buenos", 2, 2, " dí", language="es", finish="length"), GARBLED.strip()),
        (says(language="es"), GARBLED.strip()),
    ],
)
def test_an_unlikely_passage_is_replaced_by_a_likelier_one_in_another_language(play, apart, text):
    transcript, _ = play(says(0, " A", 3, 3, GARBLED, 7, 7, " B", 10), apart)
    assert times(transcript) == [(0, 3, "A"), (3, 7, text), (7, 10, "B")]


def test_a_given_language_is_not_doubted(play):
    _, requests = play(says(0, " A", 3, 3, GARBLED, 10), language="en")
    assert len(requests) == 1


def test_unlikely_text_for_what_was_passed_over_is_dropped(play):
    transcript, _ = play(says(0, " A", 4, logprob=-2), says(0, " B", 6, logprob=-2))
    assert transcript.text == "A"


def test_times_stay_within_the_recording(play):
    transcript, _ = play(says(0, " A", 8, 8, " B", 14, 14, " Thanks for watching!", 20))
    assert times(transcript) == [(0, 8, "A"), (8, 10, "B")]
    assert times(play(says(1, " Unclosed"))[0]) == [(1, 10, "Unclosed")]


def test_a_phrase_too_long_for_an_answer_is_split(play):
    transcript, _ = play(says(0, " cut", finish="length"), says(0, " A"), says(0, " B"))
    (start, middle, first), (after, end, second) = times(transcript)
    assert (start, first, second, end) == (0, "A", "B", 10)
    assert 3 < middle <= after < 7
    with pytest.raises(WhimbrelError, match="does not end"):
        play(*[says(0, " cut", finish="length")] * 99)


def test_a_loop_is_decoded_warmer_with_fixed_seeds(play):
    loop = says(0, LOOP, finish="length")
    transcript, requests = play(loop, loop, says(0, " No.", 10))
    assert transcript.text == "No."
    params = [request.params for request in requests]
    assert [(each.temperature, each.seed) for each in params] == [(0, 0), (0.2, 1), (0.4, 2)]


def test_a_prompt_that_makes_the_model_loop_is_given_up(play):
    detection, loop = says(), says(0, LOOP, finish="length")
    _, requests = play(detection, loop, loop, says(0, " No.", 10), prompt="no, no")
    assert [len(request.prompt) for request in requests] == [1, 5, 5, 1]


def test_real_repetition_is_not_traded_for_unlikely_text(play):
    transcript, _ = play(says(0, LOOP, 10), says(0, " Gnome oboe", 10, logprob=-3))
    assert transcript.text == LOOP.strip()


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (says(0, " Thank you.", 10, no_speech=0.8, logprob=-1.3), ""),
        (says(0, " Ah!", 10, no_speech=0.55, logprob=-1.8), ""),
        (says(0, LOOP, no_speech=0.8, finish="length"), ""),
        (says(0, " Sure.", 10, no_speech=0.8), "Sure."),
        (says(0, " Mumbled.", 10, logprob=-1.3), "Mumbled."),
    ],
)
def test_text_is_dropped_only_if_speech_and_words_are_both_in_doubt(play, reply, text):
    assert play(reply)[0].text == text
