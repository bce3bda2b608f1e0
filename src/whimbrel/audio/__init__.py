"""From a sound file to requests for Whisper, and from their answers to a transcript."""

from whimbrel.audio.transcriber import Transcriber
from whimbrel.audio.transcript import Segment, Transcript

__all__ = ["Segment", "Transcriber", "Transcript"]
