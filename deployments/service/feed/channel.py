"""Carries a feed's messages: pickled over mutual TLS between processes, or as they are within one."""

import asyncio
import datetime
import pickle
import ssl
import tempfile
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

LENGTH_BYTES = 4
CONNECTION_ERRORS = (OSError, EOFError)  # all that a channel raises; a `TimeoutError` is an `OSError`


class Channel(Protocol):
    def send(self, message: Any) -> None:
        """Never waits. That the peer has gone shows in `receive`."""

    async def drain(self) -> None:
        """Wait while the peer is far behind."""

    async def receive(self) -> Any: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Credentials:
    """A certificate and its key, which a gateway makes for itself and hands to its targets through Ray.

    Each end shows it, and trusts no other. So only a holder of the key can send a message that is unpickled.
    """

    certificate_pem: str
    key_pem: str = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        # Imported here, since targets load this module too and have no use for it.
        from cryptography import x509
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=specdec gateway")
        always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)  # the nodes' clocks need not agree
        builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
        return cls(
            builder.sign(key, None).public_bytes(Encoding.PEM).decode(),
            key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        )

    def context(self, *, is_server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.certificate_pem)
        with tempfile.NamedTemporaryFile("w") as file:  # `ssl` reads a key only from a file
            file.write(self.certificate_pem + self.key_pem)
            file.flush()
            context.load_cert_chain(file.name)
        return context


@dataclass(frozen=True, slots=True)
class Address:
    """Where a gateway listens for targets."""

    host: str
    port: int
    credentials: Credentials


class TlsChannel(Channel):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, address: Address) -> Self:
        context = address.credentials.context(is_server=False)
        return cls(*await asyncio.open_connection(address.host, address.port, ssl=context))

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(LENGTH_BYTES) + data)

    async def drain(self) -> None:
        await self._writer.drain()

    async def receive(self) -> Any:
        length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
        return pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()


class LocalChannel(Channel):
    """For a gateway and a target on the same event loop."""

    def __init__(self, incoming: asyncio.Queue[Any], outgoing: asyncio.Queue[Any]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = asyncio.Queue[Any](), asyncio.Queue[Any]()
        return cls(one, other), cls(other, one)

    def send(self, message: Any) -> None:
        self._outgoing.put_nowait(message)

    async def drain(self) -> None:
        """The peer runs whenever this end waits, so it is never behind."""

    async def receive(self) -> Any:
        if (message := await self._incoming.get()) is None:
            raise EOFError
        return message

    def close(self) -> None:
        self._incoming.put_nowait(None)
        self._outgoing.put_nowait(None)
