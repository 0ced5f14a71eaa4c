"""A draft server in a process of its own, which a test can freeze or kill. It prints its port."""

import asyncio
import sys

from specdec_core.draft_server.server import DraftServer
from specdec_core.settings import ModelSettings


async def main(model, token):
    server = DraftServer(ModelSettings(model=model, num_threads=1), token=token)
    await server.start()
    print(server.port, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it ends with the test, whatever ends that
    await server.stop()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
