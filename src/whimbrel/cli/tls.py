"""The server's TLS flags, under vLLM's names."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from whimbrel.core.errors import SettingsError

if TYPE_CHECKING:
    from ssl import SSLContext

logger = logging.getLogger(__name__)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("HTTPS").add_argument
    add("--ssl-certfile", metavar="FILE", help="The certificate chain, in PEM. Turns HTTPS on.")
    add("--ssl-keyfile", metavar="FILE", help="Its private key, unless that file holds it too.")
    add("--ssl-ca-certs", metavar="FILE", help="The authorities that sign clients' certificates.")
    meaning = "A client's certificate is not asked for (0, the default), optional or required."
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), default=0, help=meaning)


def load_context(args: Namespace) -> "SSLContext | None":
    """Read the files that the flags name. Without any of the flags, return `None`."""
    import ssl

    if args.ssl_certfile is None:
        if args.ssl_keyfile is not None or args.ssl_ca_certs is not None or args.ssl_cert_reqs:
            raise SettingsError("the other --ssl flags need --ssl-certfile")
        return None
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        raise SettingsError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(args.ssl_cert_reqs)
    key = "" if args.ssl_keyfile is None else f" with --ssl-keyfile {args.ssl_keyfile}"
    with _file_errors(f"--ssl-certfile {args.ssl_certfile}{key}"):
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile, _refuse_passphrase)
    if args.ssl_ca_certs is not None:
        with _file_errors(f"--ssl-ca-certs {args.ssl_ca_certs}"):
            context.load_verify_locations(args.ssl_ca_certs)
        if not args.ssl_cert_reqs:
            logger.warning("--ssl-ca-certs checks no client without --ssl-cert-reqs 2")
    return context


def _refuse_passphrase() -> NoReturn:
    raise SettingsError("the key in --ssl-keyfile or --ssl-certfile is encrypted: decrypt it first")


@contextmanager
def _file_errors(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingsError(f"cannot use {source}: {error.strerror}") from error
