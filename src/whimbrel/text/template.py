"""Chat templates, rendered as transformers renders them, in a sandbox."""

import json
import os
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.nodes import CallBlock, Const, Node, TemplateData
from jinja2.parser import Parser

from whimbrel.core.errors import CheckpointError, RequestError, SettingsError, WhimbrelError
from whimbrel.core.text_file import read_text
from whimbrel.text.sandbox import Sandbox

_BUILT_IN = {  # by `model_type`
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_ref": "deepseek_v4",
}
_JSON_KEY = re.compile(r"""[{,]\s*["']chat_template["']\s*:""")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        # A call block has its own scope, so what the body sets does not outlast it.
        return CallBlock(self.call_method("_render_body"), [], [], body).set_lineno(line)

    def _render_body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Dict:
    """The global `dict`, without the methods through which a template could change its input."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


class Template:
    """A compiled Jinja chat template."""

    def __init__(self, source: str) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.filters["from_json"] = json.loads  # in templates that come in GGUF files
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        environment.globals["dict"] = _Dict()
        try:
            tree = environment.parse(source)
            texts = [node.data for node in tree.find_all(TemplateData)]
            texts += [node.value for node in tree.find_all(Const) if isinstance(node.value, str)]
            self._compiled = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            message = f"the chat template is broken at line {error.lineno}: {error.message}"
            raise CheckpointError(message) from error
        self._source = source
        self.literal_text = "\0".join(texts)  # all that the template can write by itself

    @cached_property
    def variables(self) -> set[str]:
        """The names of the variables that it reads."""
        return find_undeclared_variables(self._compiled.environment.parse(self._source))

    @property
    def reads_content(self) -> bool:
        """Whether it can see a message's words, though it may show only those of some form."""
        return "messages" in self.variables and "content" in self._source

    @property
    def is_fixed(self) -> bool:
        """Whether it is Jinja that reads no variable, and so means to ignore the messages.

        Plain text does not count: it is a template's name or path, stored by mistake.
        """
        return "{{" in self._source and not self.variables

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return Sandbox.render(self._compiled, variables)
        except WhimbrelError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            reason = " ".join(str(error).split())[:300]
            message = f"the chat template refused these messages: {reason}"
            raise RequestError(message, "messages") from error


def named_templates(stored: object) -> dict[str, str]:
    """Read the templates in a tokenizer's `chat_template` setting, by name."""
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, dict):
        return {name: source for name, source in stored.items() if isinstance(source, str)}
    sources = {}
    for entry in stored if isinstance(stored, list) else ():
        match entry:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
    return sources


def built_in_templates(model_type: str) -> dict[str, str]:
    """Read our template for a family whose checkpoints have none, if there is one."""
    if (name := _BUILT_IN.get(model_type)) is None:
        return {}
    return {"default": read_text(Path(__file__).with_name("templates") / f"{name}.jinja")}


def given_templates(given: str | os.PathLike[str]) -> dict[str, str]:
    """Read a user's templates: Jinja, JSON with a `chat_template` key, or the path of either."""
    source = os.fspath(given)
    if isinstance(given, os.PathLike) or "{" not in source:
        # Unlike Path's, these two never raise, whatever the text is.
        if not os.path.isfile(path := os.path.expanduser(source)):  # noqa: PTH111, PTH113
            raise SettingsError(f"the chat template {source!r:.80} is neither Jinja nor a file")
        source = read_text(Path(path))
    try:
        settings = json.loads(source)
    except (ValueError, RecursionError) as error:
        if _JSON_KEY.search(source):  # as Jinja it would render, braces and all
            raise SettingsError(f"the chat template is JSON with a mistake: {error}") from None
        return {"default": source}
    settings = settings if isinstance(settings, dict) else {}
    if not (sources := named_templates(settings.get("chat_template"))):
        raise SettingsError("the chat template is JSON that has no template under chat_template")
    return sources


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
