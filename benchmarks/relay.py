"""A TCP relay on loopback that stands for a network: it delays the bytes in both directions, and can fail."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from time import monotonic

HOST = "127.0.0.1"


class Relay:
    """Any thread may set its fields."""

    port: int

    def __init__(self, to_port: int) -> None:
        self.round_trip_s = 0.0
        self.num_bytes_left: float = math.inf  # the connection is cut after these, even within a message
        self._to_port = to_port
        self._connections: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator["Relay"]:
        server = await asyncio.start_server(self._accept, HOST, 0)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            server.close()
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._join(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _join(self, near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(near_writer.close)
            try:
                far_reader, far_writer = await asyncio.open_connection(HOST, self._to_port)
                stack.callback(far_writer.close)
                async with asyncio.TaskGroup() as group:
                    for reader, writer in ((near_reader, far_writer), (far_reader, near_writer)):
                        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
                        group.create_task(self._take(reader, under_way))
                        group.create_task(self._deliver(under_way, writer))
            except* OSError:
                pass

    async def _take(self, reader: asyncio.StreamReader, under_way: asyncio.Queue[tuple[float, bytes]]) -> None:
        while data := await reader.read(2**16):
            under_way.put_nowait((monotonic() + self.round_trip_s / 2, data))
        raise ConnectionResetError

    async def _deliver(self, under_way: asyncio.Queue[tuple[float, bytes]], writer: asyncio.StreamWriter) -> None:
        while True:
            due_s, data = await under_way.get()
            await asyncio.sleep(due_s - monotonic())
            if len(data) > (num_left := self.num_bytes_left):
                self.num_bytes_left = math.inf
                writer.write(data[: int(num_left)])
                raise ConnectionResetError
            self.num_bytes_left -= len(data)
            writer.write(data)
