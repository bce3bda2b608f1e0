"""`whimbrel serve`."""

import json
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from whimbrel.cli import options
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings

logger = logging.getLogger(__name__)

_KEY_VARIABLES = ("WHIMBREL_API_KEY", "VLLM_API_KEY")


@options.with_engine_flags
def serve(
    model: options.Model,
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help=f"The API key. Default: {', or else '.join(_KEY_VARIABLES)}.")
    ] = None,
    served_model_name: options.ServedName = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGINS", help="The web origins that may call the API, or *."),
    ] = None,
    chat_template: options.ChatTemplate = None,
    flags: options.Flags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page."""
    started = time.perf_counter()
    api_key = _find_key(api_key)
    settings, template = EngineSettings(**flags), options.read_template(chat_template)
    origins = [origin for given in allowed_origins or () for origin in _origins(given)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _allow_many_connections()

    with _bind(host, port) as listener, suppress(KeyboardInterrupt):
        from whimbrel.server import http
        from whimbrel.server.app import build_app
        from whimbrel.server.service import open_service

        def announce() -> None:
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            logger.info("ready in %.2f s at %s", time.perf_counter() - started, url)

        with open_service(model, settings, served_model_name, template) as service:
            with _explaining(host, port):  # another server may have taken it meanwhile
                listener.listen()
            http.serve(build_app(service, api_key, origins), service.engine, listener, announce)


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
    """Before the weights load, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with _explaining(host, port):
        listener.bind((host, port))
    return listener


@contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def _origins(given: str) -> list[str]:
    """Separated by commas, or a JSON list as vLLM takes them."""
    try:
        listed = json.loads(given) if given.startswith("[") else given.split(",")
    except ValueError as error:
        raise SettingsError(f"--allowed-origins is not a JSON list: {error}") from error
    return [str(origin).strip().rstrip("/") for origin in listed]


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
