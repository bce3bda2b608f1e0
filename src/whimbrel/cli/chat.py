"""`whimbrel chat`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from whimbrel.cli import options
from whimbrel.cli.terminal import note, show_answer
from whimbrel.core.errors import RequestError

if TYPE_CHECKING:
    from prompt_toolkit.key_binding import KeyPressEvent

_HELP = """\
/clear     Start a new conversation
/exit      Leave, as Ctrl-D does
/help      Show this list
Alt-Enter  Start a new line; pasted lines are one message too
Up, Down   Recall earlier messages; Ctrl-R searches them
Ctrl-C     Stop an answer, or drop what you have typed"""


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    options.add_answer_flags(parser)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Hold a conversation in the terminal."""
    sampling = options.sampling_flags(args)
    history = opening = [{"role": "system", "content": args.system}] if args.system else []
    with options.open_llm(args) as llm:
        params = options.answer_params(llm, sampling)
        note("/help lists the commands and keys. Ctrl-D leaves.")
        for message in _typed_messages() if sys.stdin.isatty() else map(str.strip, sys.stdin):
            match message.strip():
                case "":
                    pass
                case "/exit":
                    break
                case "/help":
                    note(_HELP)
                case "/clear":
                    history = opening
                case _:  # other words with a slash may be the model's own, as /no_think is
                    asked = [*history, {"role": "user", "content": message}]
                    try:
                        (answer,) = show_answer(llm.stream(asked, params)).outputs
                        history = [*asked, {"role": "assistant", "content": answer.content}]
                    except KeyboardInterrupt:
                        note("\nStopped. This turn is left out of the conversation.")
                    except RequestError as error:
                        advice = "; /clear starts again" if history != opening else ""
                        note(f"error: {error}{advice}")


def _typed_messages() -> Iterator[str]:
    """Yield the messages that the user writes in a line editor, until Ctrl-D."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("enter")(_on_enter)
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        output=create_output(sys.stderr),
    )
    while True:
        try:
            yield session.prompt().lstrip("\n").rstrip()
        except KeyboardInterrupt:
            note("Ctrl-D or /exit leaves.")
        except EOFError:
            return


def _on_enter(event: "KeyPressEvent") -> None:
    """Send the message, unless more text is waiting: not every terminal marks a paste."""
    if any(key.data.isprintable() and key.data for key in event.key_processor.input_queue):
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()
