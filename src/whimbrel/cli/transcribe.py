"""`whimbrel transcribe`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from whimbrel.cli import options

logger = logging.getLogger(__name__)


@options.with_engine_flags
def transcribe(
    model: options.Model,
    audio: Annotated[
        Path,
        typer.Argument(
            metavar="AUDIO_FILE",
            exists=True,
            dir_okay=False,
            help="WAV, FLAC, MP3, Ogg, M4A, MP4, MPEG, AAC or WebM.",
        ),
    ],
    *,
    language: Annotated[
        str | None, typer.Option(help="A code such as en. Default: the model's own, or detected.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="Text that shows the spelling of names and terms.")
    ] = None,
    response_format: Annotated[
        Literal["text", "srt", "vtt", "json", "verbose_json"],  # importing it would slow --help
        typer.Option(help="srt, vtt and verbose_json have timestamps."),
    ] = "text",
    flags: options.Flags,
) -> None:
    """Print what is said in a recording, with a Whisper model."""
    from whimbrel.media.sound import require_decoder

    require_decoder()  # before the model is downloaded
    with options.open_llm(model, flags) as llm:
        transcript = llm.transcribe(audio, language=language, prompt=prompt)
    heard = f"in the language {transcript.language}" if transcript.segments else "with no speech"
    logger.info("%.1f s of sound, %s", transcript.duration, heard)
    print(transcript.render(response_format), end="")
