"""Messages over TCP. As with Ray's own they are pickled, so each end first proves that it knows the gateway's key."""

import asyncio
import hmac
import pickle
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

LENGTH_BYTES = 4
NONCE_BYTES = 16
BROKEN = (OSError, EOFError)  # all that a channel raises; a `TimeoutError` is an `OSError`


@dataclass(frozen=True, slots=True)
class Address:
    """Where a gateway listens for targets, which learn this through Ray."""

    host: str
    port: int
    key: bytes = field(repr=False)


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, address: Address) -> Self:
        return cls(*await asyncio.open_connection(address.host, address.port))

    async def authenticate(self, key: bytes, *, own_role: bytes, peer_role: bytes) -> None:
        """The roles differ, so that neither end's proof can be passed off as the other's."""
        nonce = secrets.token_bytes(NONCE_BYTES)
        self._writer.write(nonce)
        self._writer.write(hmac.digest(key, own_role + await self._reader.readexactly(NONCE_BYTES), "sha256"))
        expected = hmac.digest(key, peer_role + nonce, "sha256")
        if not hmac.compare_digest(await self._reader.readexactly(len(expected)), expected):
            raise ConnectionRefusedError("the peer does not know the key")

    def send(self, message: Any) -> None:
        """Never waits. That the peer has gone shows in `receive`."""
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
