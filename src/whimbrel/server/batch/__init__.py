"""OpenAI batch files, answered by the same adapters as HTTP requests."""

from whimbrel.server.batch.answering import answer_lines
from whimbrel.server.batch.lines import read_lines
from whimbrel.server.batch.output import Output
from whimbrel.server.batch.rows import Origin

__all__ = ["Origin", "Output", "answer_lines", "read_lines"]
