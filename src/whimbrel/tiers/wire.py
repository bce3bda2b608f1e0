"""The connection between a decode server and a prefill server.

It is TLS, in which each side proves that it has the key that both were given. The prefill server
says `Hello`, the decode server asks one question, and the prefill server answers. A message is
MessagePack after its length, and pages are records.
"""

import socket
import ssl
from io import BufferedIOBase
from typing import Any, NamedTuple, NoReturn

import msgspec

from whimbrel.core.cache import Key
from whimbrel.core.errors import SettingsError
from whimbrel.core.request import MediaSpan

BEAT_SECONDS = 0.5  # between two `Working` messages
SILENCE_SECONDS = 5.0  # after which the other side counts as gone
_LENGTH_BYTES = 4


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    identity: bytes  # of the model and the code, so servers that agree on it agree on the rest


class Prefill(Message):
    """Asks for a prompt to be computed, and which of `keys` are cached then."""

    keys: list[Key]
    prompt: list[int]
    cache_salt: str | None
    media: tuple[MediaSpan, ...]
    borders: tuple[int, ...]
    priority: int


class Prefilled(Message):
    keys: list[Key]
    cached_tokens: int  # that did not have to be computed


class Pull(Message):
    """Asks for pages. They come in order, until one that is no longer cached is refused."""

    keys: list[Key]


class Pages(Message):
    count: int  # of the records that follow


class Working(Message):
    """Says that the answer is still to come."""


class Refused(Message):
    reason: str


def send(stream: BufferedIOBase, message: Message) -> None:
    data = msgspec.msgpack.encode(message)
    stream.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    stream.flush()


def receive(stream: BufferedIOBase, kinds: Any) -> Any:
    """Read a message of the union `kinds`. Any fault is an `OSError`."""
    data = stream.read(int.from_bytes(stream.read(_LENGTH_BYTES)))
    try:
        return msgspec.msgpack.decode(data, type=kinds)
    except msgspec.DecodeError as error:
        cause = f"a message cannot be read: {error}" if data else "the connection has ended"
        raise ConnectionError(cause) from None


class Tls:
    """One side's TLS settings. It shows the certificate in `key_file`, and trusts no other."""

    def __init__(self, key_file: str, *, is_server: bool) -> None:
        def refuse_passphrase() -> NoReturn:
            raise SettingsError(f"transfer_key {key_file} is encrypted: decrypt it first")

        self._is_server = is_server
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it need not be self-signed
        try:
            context.load_cert_chain(key_file, password=refuse_passphrase)
            context.load_verify_locations(key_file)
        except OSError as error:
            raise SettingsError(
                f"cannot read a certificate and its private key, in PEM, from transfer_key "
                f"{key_file}: {error.strerror}"
            ) from error
        if context.cert_store_stats()["x509"] > 1:  # an authority would vouch for other keys too
            raise SettingsError(f"transfer_key {key_file} must hold one certificate, not a chain")
        self._context = context

    def wrap(self, connection: socket.socket) -> ssl.SSLSocket:
        """Take over a connection, and shake hands."""
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._context.wrap_socket(connection, server_side=self._is_server)


class Peer(NamedTuple):
    """A prefill server, as a decode server reaches it."""

    address: tuple[str, int]
    tls: Tls
