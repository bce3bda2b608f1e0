"""Grammars for a reply in which the model chooses whether to call a tool.

If any tool is strict, a call that opens is held to the model's own format, and a strict tool's
arguments to their schema. Only more calls may follow.
"""

from collections.abc import Callable
from dataclasses import replace

from whimbrel.core.grammar import Grammar
from whimbrel.text.grammar import arguments_schema, literal
from whimbrel.text.lark import SPACE, Rules, escape
from whimbrel.text.parameters import properties_of, python_constants, standalone
from whimbrel.text.replies import ReplyFormat, dialects, harmony
from whimbrel.text.replies.calls import (
    DEEPSEEK_MARKERS,
    DSML,
    DSML_VALUE_ENDS,
    KIMI_MARKERS,
    Functions,
)
from whimbrel.text.replies.dialects import Dialect
from whimbrel.text.replies.literals import GEMMA, PYTHON, Syntax
from whimbrel.text.replies.values import BareString, bare_string
from whimbrel.text.strict_literals import COMMA, Literals

_ARGUMENTS_KEY = r'/,[ \t\n]{0,8}"(arguments|parameters)": ?/'
_COMMAND_HEAD = r'/\{[ \n]{0,16}("tool_call_id": ?"[0-9]{1,6}",[ \n]{0,16})?"tool_name": ?/'
_COMMAND_KEY = r'/,[ \n]{0,16}"parameters": ?/'
_DSML_CALLS = "/(function_|tool_)?calls>/"


def strict_grammar(form: ReplyFormat, rules: Rules) -> Grammar:
    """Build a grammar that allows any text and reasoning, but only valid calls."""
    calls = _Calls(rules, form.functions)
    if form.has_channels:
        header = _harmony_header(rules, "analysis", "commentary", "final")
        another = f"({_harmony_next(rules)})?"
        words = rules.free_text(dict.fromkeys(harmony.MESSAGE_ENDS, another), may_end=True)
        end = rules.marker(harmony.CALL)
        return rules.grammar(f"{header} {words} | {calls.harmony()} ({end} {another})?")
    by_opener = {dialect.opener: dialect for dialect in form.dialects}
    branches = {opener: calls.after_opener(dialect) for opener, dialect in by_opener.items()}
    bare = [calls.bare()] if any(dialect.may_be_bare for dialect in form.dialects) else []
    openers = [form.thinking.opener] if form.thinking else []
    answer = rules.free_text(branches, *bare, may_end=True, without=openers)
    if form.thinking is None:
        return rules.grammar(answer)
    reasoning = rules.free_text({form.thinking.closer: answer}, may_end=True)
    if form.is_thinking:
        return rules.grammar(reasoning)
    opener = form.thinking.opener
    opens = rules.any_of([rules.marker(opener), rules.first_match(r"\s*" + escape(opener))])
    return rules.grammar(f"{answer} | {SPACE} {opens} {reasoning}")


def answer_or_calls(answer: Grammar, form: ReplyFormat, rules: Rules) -> Grammar:
    """Widen the grammar of an `answer`, so that calls may come in its place."""
    calls, text = _Calls(rules, form.functions), rules.nested(answer)
    if form.has_channels:
        options = [harmony_answer(rules, text), calls.harmony()]
    else:
        by_opener = {dialect.opener: dialect for dialect in form.dialects}
        options = [text]
        for opener, dialect in by_opener.items():
            # Spelled out, an opener could hide an answer that starts with the same letters.
            opens = rules.marker(opener, may_be_spelled=False)
            is_held = form.has_strict_tools or dialect.is_plain
            rest = calls.after_opener(dialect) if is_held else rules.free_text({}, may_end=True)
            options.append(f"{opens} {rest}")
            if dialect.may_be_bare:
                options.append(calls.bare_beside_json())
    return replace(answer, source=rules.grammar(" | ".join(options)).source)


def harmony_answer(rules: Rules, answer: str) -> str:
    """Match reasoning and then the whole grammar again, or `answer` in the final channel."""
    reasoning = f"{rules.through(*harmony.MESSAGE_ENDS)} {_harmony_next(rules)}"
    analysis, final = (_harmony_header(rules, it) for it in ("analysis", "final"))
    return f"{analysis} {reasoning} | {final} {answer}"


def _harmony_header(rules: Rules, *channels: str) -> str:
    names = rules.any_of([literal(channel) for channel in channels])
    return f"{rules.marker(harmony.CHANNEL)} {names} {rules.marker(harmony.MESSAGE)}"


def _harmony_next(rules: Rules) -> str:
    """Match a further Harmony message, which may be anything that the grammar allows."""
    return f'{rules.marker(harmony.START)} "assistant" start'


class _Calls:
    """Builds Lark expressions for calls. Each mirrors its reader in `replies.calls`."""

    def __init__(self, rules: Rules, functions: Functions) -> None:
        self._rules, self._functions = rules, functions

    def after_opener(self, dialect: Dialect) -> str:
        closer = dialect.closer and self._rules.marker(dialect.closer)
        formats: dict[str, Callable[[], str]] = {
            "json": lambda: f"{self._json_call()} {SPACE} {closer}",
            "json_list": lambda: f"{self._json_list()} {SPACE} {closer}",
            "llama": self._llama,
            "llama4": lambda: f"{closer}? {self._llama()} {closer}?",
            "pythonic": lambda: f'{self._python(COMMA)} "]"',
            "command": lambda: f"{self._command()} {SPACE} {closer}",
            "fenced_command": lambda: f'"```json" {SPACE} {self._command()} {SPACE} "```"',
            "functionary": lambda: f"{self._functionary()} {closer}",
            "mistral": self._mistral,
            "deepseek": self._deepseek,
            "dsml": self._dsml,
            "glm": self._glm,
            "qwen_coder": lambda: self._qwen_coder('"\\n"?'),
            "mimo": lambda: self._qwen_coder(""),
            "minimax": lambda: f"{self._minimax()} {closer}",
            "minicpm": lambda: f"{self._minicpm()} {closer}",
            "kimi": self._kimi,
            "gemma": lambda: f"{self._literal_call(GEMMA, 'call:')} {closer}",
            "lfm": lambda: f'"[" {self._python(COMMA)} "]" {closer}',
            "olmo": lambda: f"{self._python(SPACE)} {SPACE} {closer}",
        }
        calls = self._rules.rule(f"{SPACE} {formats[dialect.name]()} {SPACE}")
        return f"{calls} ({self._rules.marker(dialect.opener)} {calls})*"

    def bare(self) -> str:
        """Match Llama's calls with no opener. Any other JSON stays free, so the name decides."""

        def first(name: str) -> str:
            head = self._rules.first_match(rf"\s*{dialects.JSON_HEAD}{escape(literal(name))}")
            return f"{head} {_ARGUMENTS_KEY} {self._arguments(name)}"

        return f'{self._each(first)} {SPACE} "}}" {self._more_json_calls()} {SPACE}'

    def bare_beside_json(self) -> str:
        """Match one bare call, in the lexemes of `%json`, since the lexer cannot backtrack."""
        rest = self._each(
            lambda name: (
                rf'{literal(literal(name))} /, ?/ "\"parameters\"" /: ?/ {self._arguments(name)}'
            )
        )
        return rf'"{{" "\"name\"" /: ?/ {rest} "}}"'

    def harmony(self) -> str:
        marker = self._rules.marker
        channel, message = marker(harmony.CHANNEL), marker(harmony.MESSAGE)
        to_tool = f'{channel} ("analysis" | "commentary")'
        constrain = marker(harmony.CONSTRAIN)
        kind = f'(" json" | " "? {constrain} "json" | " ")? {message}'

        def call(name: str) -> str:
            recipient = f'" " {literal(harmony.RECIPIENT + name)}'
            return f"({to_tool} {recipient} | {recipient} {to_tool}) {kind} {self._arguments(name)}"

        return self._each(call)

    def _functionary(self) -> str:
        return self._each(lambda name: f'{literal(name)} ">" {self._arguments(name)}')

    def _json_list(self) -> str:
        call = f"{SPACE} {self._json_call()} {SPACE}"
        return f'"[" {call} ("," {call})* "]"'

    def _command(self) -> str:
        rest = self._each(
            lambda name: f"{literal(literal(name))} {_COMMAND_KEY} {self._arguments(name)}"
        )
        call = self._rules.rule(f'{SPACE} {_COMMAND_HEAD} {rest} {SPACE} "}}" {SPACE}')
        return f'"[" {call} ("," {call})* "]"'

    def _llama(self) -> str:
        return f"{self._json_call()} {self._more_json_calls()}"

    def _mistral(self) -> str:
        marker = self._rules.marker
        middle = f"({marker('[CALL_ID]')} /[0-9A-Za-z]{{1,64}}/)? {marker('[ARGS]')}"
        named = self._each(lambda name: f"{literal(name)} {middle} {self._arguments(name)}")
        return self._rules.any_of([self._json_list(), named])

    def _deepseek(self) -> str:
        begin, separator, end, all_end = map(self._rules.marker, DEEPSEEK_MARKERS)

        def call(name: str) -> str:
            tool, arguments = literal(name), self._arguments(name)
            fenced = f'{SPACE} "```json" {SPACE} {arguments} {SPACE} "```"'
            return f'{tool} {separator} {arguments} | "function" {separator} {tool} {fenced}'

        return f"({begin} {self._each(call)} {end} {SPACE})+ {all_end}"

    def _dsml(self) -> str:
        rules = self._rules
        # V4.1 puts a space before each element's name.
        opener, closer = (rules.marker(it + DSML) + ' " "?' for it in ("<", "</"))
        end = f'{closer} "parameter>"'
        text = self._bare_text(*DSML_VALUE_ENDS)

        def parameter(key: str | None, bare: BareString | None, value: str | None) -> str:
            name = '/[^"<>]+/' if key is None else literal(key)
            strings = f"{self._choice(bare.choices)} {end}" if bare and bare.choices else text
            ways = []
            if bare or key is None:
                ways.append(f'"true\\">" {strings}')
            if key is None or value or (bare and bare.nullable):
                other = text if key is None else f"{value or literal('null')} {end}"
                ways.append(f'"false\\">" {other}')
            head = f'{opener} "parameter name=\\"" {name} "\\" string=\\""'
            return f"{head} {rules.any_of(ways)}"

        call = self._each(
            lambda name: f'{literal(name)} "\\">" {SPACE} {self._tagged(name, parameter)}'
        )
        calls = f'({opener} "invoke name=\\"" {call} {closer} "invoke>" {SPACE})+'
        return f"{_DSML_CALLS} {SPACE} {calls} {closer} {_DSML_CALLS}"

    def _glm(self) -> str:
        marker = self._rules.marker
        opener, closer = marker("<arg_key>"), marker("</arg_key>")
        start = marker("<arg_value>")

        def parameter(key: str | None, bare: BareString | None, value: str | None) -> str:
            name = "/[^<]+/" if key is None else literal(key)
            body = self._tagged_value(bare, value, "</arg_value>")
            return f"{opener} {name} {closer} {SPACE} {start} {body}"

        call = self._each(lambda name: f"{literal(name)} {SPACE} {self._tagged(name, parameter)}")
        return f"{call} {marker('</tool_call>')}"

    def _qwen_coder(self, padding: str) -> str:
        marker = self._rules.marker
        opener = marker("<parameter=")

        def parameter(key: str | None, bare: BareString | None, value: str | None) -> str:
            name = "/[^<>]+/" if key is None else literal(key)
            if bare and bare.choices and bare.nullable:
                bare = bare._replace(choices=[*bare.choices, "None"])
            body = self._tagged_value(bare, value, "</parameter>", padding)
            return f'{opener} {name} ">" {body}'

        def call(name: str) -> str:
            return f'{literal(name)} ">" {SPACE} {self._tagged(name, parameter, constants=True)}'

        closers = f"{marker('</function>')} {SPACE} {marker('</tool_call>')}"
        return f"{marker('<function=')} {self._each(call)} {closers}"

    def _minimax(self) -> str:
        call = self._named_elements('"<parameter"', "</parameter>")
        return f'("<invoke name=\\"" {call} "</invoke>" {SPACE})+'

    def _minicpm(self) -> str:
        call = self._named_elements(self._rules.marker("<param"), "</param>")
        return f'"name=\\"" {call}'

    def _named_elements(self, opener: str, closer: str) -> str:
        """Match f">, and then `opener` name="k">v and `closer` for each parameter."""

        def parameter(key: str | None, bare: BareString | None, value: str | None) -> str:
            name = '/[^"<>]+/' if key is None else literal(key)
            body = self._tagged_value(bare, value, closer)
            return f'{opener} " name=\\"" {name} "\\">" {body}'

        return self._each(
            lambda name: f'{literal(name)} "\\">" {SPACE} {self._tagged(name, parameter)}'
        )

    def _kimi(self) -> str:
        begin, separator, end, all_end = map(self._rules.marker, KIMI_MARKERS)

        def call(name: str) -> str:
            id = literal(f"functions.{name}:") + " /[0-9]{1,6}/"
            return f"{id} {separator} {self._arguments(name)}"

        return f"({begin} {self._each(call)} {end} {SPACE})+ {all_end}"

    def _literal_call(self, syntax: Syntax, prefix: str = "") -> str:
        literals = Literals(self._rules, syntax)
        return self._each(
            lambda name: f"{literal(prefix + name)} {literals.arguments(self._functions[name])}"
        )

    def _python(self, separator: str) -> str:
        call = self._literal_call(PYTHON)
        return f"{call} ({separator} {call})*"

    def _each(self, call: Callable[[str], str]) -> str:
        return self._rules.any_of([call(name) for name in self._functions])

    def _choice(self, texts: list[str]) -> str:
        return self._rules.any_of([literal(text) for text in texts])

    def _arguments(self, name: str) -> str:
        function = self._functions[name]
        is_strict = function.get("strict")
        return self._rules.json(arguments_schema(function) if is_strict else {"type": "object"})

    def _json_call(self) -> str:
        rest = self._each(
            lambda name: f"{literal(literal(name))} {_ARGUMENTS_KEY} {self._arguments(name)}"
        )
        return self._rules.rule(f'/{dialects.JSON_HEAD}/ {rest} {SPACE} "}}"')

    def _more_json_calls(self) -> str:
        return f'(";"? {SPACE} {self._json_call()})*'

    def _bare_text(self, *closers: str) -> str:
        """An unquoted value and its closing tag. A tag that words follow is part of the value."""
        piece = self._rules.through(*closers)
        return self._rules.rule(rf"{piece} ({SPACE} /[^<\s]/ {piece})*")

    def _tagged_value(
        self, bare: BareString | None, value: str | None, closer: str, padding: str = ""
    ) -> str:
        """Match a parameter's bare string or its JSON `value`, and its closing tag."""
        if bare and bare.choices:
            value = self._choice(bare.choices + ["null"] * bare.nullable)
        if value is None:
            return self._bare_text(closer)
        return f"{padding} {value} {padding} {self._rules.marker(closer)}"

    def _tagged(
        self,
        name: str,
        parameter: Callable[[str | None, BareString | None, str | None], str],
        *,
        constants: bool = False,
    ) -> str:
        """Match a tool's parameters, in a format with tags around each.

        `parameter` is given a key, or None for any, and either its bare string or its JSON.
        With `constants`, Python's spellings may stand for JSON's.
        """
        function = self._functions[name]
        if not function.get("strict"):
            return self._rules.rule(f"({parameter(None, None, None)} {SPACE})*")
        root = arguments_schema(function)
        properties, required = properties_of(name, root)
        parts = []
        for key, schema in properties.items():
            bare = bare_string(schema, root)
            value = None if bare else self._rules.json(standalone(name, schema, root))
            if value and constants:
                value = self._rules.any_of([value, *map(literal, python_constants(schema, root))])
            parts.append(f"({parameter(key, bare, value)} {SPACE}){'' if key in required else '?'}")
        return " ".join(parts)
