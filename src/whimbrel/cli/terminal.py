"""What the commands show while they work. Only results go to stdout."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from whimbrel.frontend.results import RequestOutput

# A model's answer must not be able to move the cursor or retitle the window.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


def note(message: str) -> None:
    """Print a line to stderr."""
    print(message, file=sys.stderr, flush=True)


def show_answer(stream: Generator[str, None, "RequestOutput"]) -> "RequestOutput":
    """Print an answer as it comes, then its speed."""
    hidden = _CONTROLS if sys.stdout.isatty() else {}
    with closing(stream):
        try:
            while True:
                print(next(stream).translate(hidden), end="", flush=True)
        except StopIteration as end:
            result: RequestOutput = end.value
    print(flush=True)
    note(_speed(result))
    return result


def _speed(result: "RequestOutput") -> str:
    times, (answer,) = result.metrics, result.outputs
    waited = times.first_token_time - times.arrival_time
    cached = f" ({result.num_cached_tokens} cached)" if result.num_cached_tokens else ""
    line = f"prompt: {len(result.prompt_token_ids)} tokens{cached} in {waited:.2f} s"
    line += f"; answer: {len(answer.token_ids)} tokens"
    if len(answer.token_ids) > 1:
        rate = (len(answer.token_ids) - 1) / (times.finished_time - times.first_token_time)
        line += f" at {rate:.1f} tokens/s"
    return line + (", cut at the length limit" if answer.finish_reason == "length" else "")


@contextmanager
def progress(unit: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Show a progress bar on stderr. Call the yielded function after each `unit`."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(unit, total=total, completed=done)
        yield lambda: bar.advance(task)


def byte_size(count: int) -> str:
    power = 1 + (count >= 2**20) + (count >= 2**30)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB"
