"""`whimbrel transcribe`."""

import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from whimbrel.cli import options

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    formats = "WAV, FLAC, MP3, Ogg, M4A, MP4, MPEG, AAC or WebM."
    add("audio", type=_existing_file, metavar="AUDIO_FILE", help=formats)
    add("--language", metavar="CODE", help="Such as en. Default: the model's own, or detected.")
    add("--prompt", metavar="TEXT", help="Text that shows the spelling of names and terms.")
    add(
        "--response-format",
        choices=("text", "srt", "vtt", "json", "verbose_json"),  # importing them would slow --help
        default="text",
        help="srt, vtt and verbose_json have timestamps.",
    )
    options.add_engine_flags(parser)


def _existing_file(text: str) -> Path:
    path = Path(text)
    if not path.exists():
        raise ArgumentTypeError(f"{text!r} does not exist")
    if path.is_dir():
        raise ArgumentTypeError(f"{text!r} is a directory")
    return path


def run(args: Namespace) -> None:
    """Print what is said in a recording, with a Whisper model."""
    from whimbrel.media.sound import require_decoder

    require_decoder()  # before the model is downloaded
    with options.open_llm(args) as llm:
        transcript = llm.transcribe(args.audio, language=args.language, prompt=args.prompt)
    heard = f"in the language {transcript.language}" if transcript.segments else "with no speech"
    logger.info("%.1f s of sound, %s", transcript.duration, heard)
    print(transcript.render(args.response_format), end="")
