"""A transcript, and the formats of OpenAI's API that it can be written in."""

import html
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

ResponseFormat = Literal["json", "text", "srt", "verbose_json", "vtt"]


class Segment(NamedTuple):
    """A phrase between two timestamps. The fields from `language` on describe its whole window."""

    start: float  # seconds into the recording
    end: float
    text: str
    tokens: list[int]  # its timestamps included, which count from the window's start
    language: str
    seek: int  # the window's start, in hundredths of a second
    temperature: float  # of the attempt that was kept
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class Transcript:
    language: str | None  # the code of the one spoken longest; None if none was given or heard
    duration: float  # seconds
    segments: list[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def render(self, response_format: ResponseFormat) -> str:
        """Format the transcript as the body of a reply or a file, with a final newline."""
        match response_format:
            case "text":
                return self.text + "\n"
            case "srt":
                cues = (_cue(segment, ",", segment.text) for segment in self.segments)
                return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))
            case "vtt":
                cues = (_cue(s, ".", html.escape(s.text, quote=False)) for s in self.segments)
                return "WEBVTT\n\n" + "".join(cues)
            case "json" | "verbose_json":
                usage = {"type": "duration", "seconds": math.ceil(self.duration)}
                details = self._details() if response_format == "verbose_json" else {}
                reply = {**details, "text": self.text, "usage": usage}
                return msgspec.json.encode(reply).decode() + "\n"
        raise ValueError(f"there is no format {response_format!r}")

    def _details(self) -> dict[str, Any]:
        return {
            "task": "transcribe",
            "language": self.language or "",  # clients expect a string
            "duration": self.duration,
            "segments": [{"id": i, **each._asdict()} for i, each in enumerate(self.segments)],
        }


def _cue(segment: Segment, decimal_mark: str, text: str) -> str:
    times = " --> ".join(_clock(time, decimal_mark) for time in (segment.start, segment.end))
    line = " ".join(text.split())  # a blank line would end the cue
    return f"{times}\n{line}\n\n"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
