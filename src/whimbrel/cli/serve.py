"""`whimbrel serve`."""

import json
import logging
import math
import os
import resource
import signal
import socket
import sys
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from whimbrel.cli import options, switching, tls
from whimbrel.cli.parser import Parser, in_range
from whimbrel.core.duration import duration
from whimbrel.core.errors import SettingsError
from whimbrel.core.logs import LogSettings, request_logger
from whimbrel.core.settings import EngineSettings
from whimbrel.server.limits import REQUEST_MEMORY_MIB

if TYPE_CHECKING:
    from whimbrel.server.models import Models

logger = logging.getLogger(__name__)

_KEY_VARIABLES = ("WHIMBREL_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY")
_NOT_SETTINGS = ("run", "notes", "dry_run", "config")
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_CONTAINER_FILES = (Path("/.dockerenv"), Path("/run/.containerenv"))  # Docker's and Podman's


def add_arguments(parser: Parser) -> None:
    options.add_model(parser)
    meaning = "More models. Each then loads on first use, and a request chooses one by its name."
    parser.add_argument("more_models", nargs="*", default=[], metavar="MODEL", help=meaning)
    add = parser.add_argument_group("server").add_argument
    variables = ", or else ".join(_KEY_VARIABLES)
    add("--host", default="127.0.0.1", help="The address to listen on.")
    add("--port", type=in_range(int, 0, 65535), default=8000, help="0 takes any free one.")
    add("--api-key", metavar="KEY", help=f"The API key. Default: {variables}.")
    options.add_served_names(parser)
    meaning = "The web origins that may call the API, or *."
    add("--allowed-origins", action="append", metavar="ORIGINS", help=meaning)
    options.add_chat_template(parser)
    meaning = "The seconds that open requests get after SIGTERM."
    add("--drain-timeout", type=in_range(int, 0, 86400), default=30, metavar="N", help=meaning)
    meaning = "The memory of all requests in flight, outside the cache. One may take half."
    size = in_range(int, 64, 2**24)
    add("--request-memory", type=size, default=REQUEST_MEMORY_MIB, metavar="MIB", help=meaning)
    _add_flags_for_several(parser)
    _add_log_flags(parser)
    tls.add_flags(parser)
    meaning = "Print the resolved settings as JSON, and end. It reads no model."
    parser.add_argument("--dry-run", action="store_true", help=meaning)
    options.add_engine_flags(parser, serving=True)
    switching.accept_other_engines(parser)


def _add_flags_for_several(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("several models").add_argument
    meaning = "How long an idle model stays loaded, in seconds or as 1h30m. -1 is for ever."
    add("--keep-alive", type=duration, default="5m", metavar="TIME", help=meaning)
    meaning = "The memory of all loaded models. Default: 80%% of what is free, or of the GPU's."
    add("--model-memory", type=in_range(int, 1, 2**30), metavar="MIB", help=meaning)


def _add_log_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("logging").add_argument
    add("--log-level", type=str.lower, choices=_LOG_LEVELS, default="info", help="What to show.")
    add("--log-format", choices=("text", "json"), default="text", help="json is an object a line.")
    add("--log-requests", action=BooleanOptionalAction, default=True, help="Log each request.")


def run(args: Namespace) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page."""
    started = time.perf_counter()
    LogSettings(getattr(logging, args.log_level.upper()), args.log_format == "json").apply()
    request_logger.disabled = not args.log_requests
    host, port, api_key = args.host, args.port, _find_key(args.api_key)
    settings = options.engine_settings(args)
    origins = [origin for given in args.allowed_origins or () for origin in _origins(given)]
    names = _several_names(args) if args.more_models else options.served_names(args)
    if args.model_memory and not args.more_models:
        raise SettingsError("--model-memory is for several models: give --max-total-tokens")
    for note in args.notes:
        logger.warning("%s", note)
    if args.dry_run:
        resolved = {name: value for name, value in vars(args).items() if name not in _NOT_SETTINGS}
        resolved |= {"served_model_name": names, "allowed_origins": origins}
        resolved["keep_alive"] = -1 if math.isinf(args.keep_alive) else args.keep_alive
        print(json.dumps(resolved | {"api_key": api_key and "(hidden)"}, indent=2, default=str))
        return
    template = options.read_template(args.chat_template)
    context = tls.load_context(args)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _allow_many_connections()

    with _bind(host, port) as listener, suppress(KeyboardInterrupt):
        from whimbrel.server.app import build_app
        from whimbrel.server.http import Server

        def on_ready() -> None:
            scheme, name = "https" if context else "http", f"[{host}]" if ":" in host else host
            url = f"{scheme}://{name}:{listener.getsockname()[1]}"
            logger.info("ready in %.2f s at %s", time.perf_counter() - started, url)
            if host == "127.0.0.1" and _is_in_container():
                logger.warning("to be reached from outside this container, give --host 0.0.0.0")

        with _open_models(args, settings, names, template) as models:
            with _address_errors(host, port):  # another server may have taken it meanwhile
                listener.listen()
            app, seconds = build_app(models, api_key, origins), args.drain_timeout
            server = Server(app, models, tls=context, drain_seconds=seconds, on_ready=on_ready)
            server.serve_forever(listener)


@contextmanager
def _open_models(
    args: Namespace, settings: EngineSettings, names: list[str], template: str | None
) -> Iterator["Models"]:
    """Load the one model, or check each of several."""
    from whimbrel.frontend.process_client import ProcessClient
    from whimbrel.server.models import OneModel
    from whimbrel.server.service import Shared, open_service

    shared = Shared(args.request_memory)
    if not args.more_models:
        with open_service(ProcessClient(args.model, settings), names, template, shared) as service:
            yield OneModel(service)
        return
    from whimbrel.server.planning import check_flags, find_budget, plan_models
    from whimbrel.server.swapping import SwappingModels

    check_flags(settings, template)
    budget = find_budget(settings, args.model_memory)
    plans = plan_models([args.model, *args.more_models], settings, budget)
    yield SwappingModels(dict(zip(names, plans, strict=True)), shared, budget, args.keep_alive)


def _several_names(args: Namespace) -> list[str]:
    models = [args.model, *args.more_models]
    names: list[str] = args.served_model_name or models
    if len(names) != len(models) or not all(names):
        raise SettingsError(f"--served-model-name needs one name for each of {len(models)} models")
    for name in names:
        if names.count(name) > 1:
            raise SettingsError(f"two models have the name {name!r}")
    return names


def _find_key(flag: str | None) -> str | None:
    """The first key that is given. An empty one is usually an unset shell variable, so it fails."""
    sources = {"--api-key": flag} | {name: os.environ.get(name) for name in _KEY_VARIABLES}
    for source, key in sources.items():
        if key is None:
            continue
        if not key.strip():
            raise SettingsError(f"{source} is empty; leave it out to serve without a key")
        return key.strip()  # as HTTP strips a header's value
    return None


def _bind(host: str, port: int) -> socket.socket:
    """Bind the port before the weights load, so that one in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with _address_errors(host, port):
        listener.bind((host, port))
    return listener


@contextmanager
def _address_errors(host: str, port: int) -> Iterator[None]:
    """Turn a socket's error into one that names the address."""
    try:
        yield
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def _origins(given: str) -> list[str]:
    """Parse origins that are separated by commas, or a JSON list as vLLM takes them."""
    try:
        listed = json.loads(given) if given.startswith("[") else given.split(",")
    except ValueError as error:
        raise SettingsError(f"--allowed-origins is not a JSON list: {error}") from error
    return [str(origin).strip().rstrip("/") for origin in listed]


def _is_in_container() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(map(Path.exists, _CONTAINER_FILES))


def _allow_many_connections() -> None:
    """Raise the limit of open files: the usual 1,024 is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
