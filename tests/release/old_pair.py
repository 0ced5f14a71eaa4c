"""Run on a release's code: its target answers a request with the test's draft, and its own draft then waits."""

import asyncio  # noqa: I001 (the order would follow where modules lie today)
import json
import sys

import specdec_core
from specdec_core.link.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings


async def main(target, draft, token, port, prompt_ids, max_tokens, sampling):
    options = {"num_threads": 1, "kernel": "torch"}  # or the release's own kernel would be compiled
    server = DraftServer(ModelSettings(model=draft, **options), token=token)
    worker = TargetWorker(
        ModelSettings(model=target, **options), BatchSettings(), SpeculationSettings(), link_token=token
    )
    await server.start()
    await worker.start()
    worker.connect_draft(f"127.0.0.1:{port}")
    async with asyncio.timeout(60):
        while worker.snapshot().link.state != "up":
            await asyncio.sleep(0.01)
    request = SequenceRequest(
        sequence_id="old",
        prompt_ids=tuple(prompt_ids),
        max_tokens=max_tokens,
        sampling=SamplingOptions(**sampling),
        depth=3,
        drafters=("model",),
    )
    updates = [update async for update in worker.generate(request)]
    result = {
        "code": specdec_core.__file__,
        "port": server.port,
        "token_ids": [token_id for update in updates for token_id in update.token_ids],
        "num_accepted": sum(update.round.num_accepted for update in updates if update.round),
    }
    print(json.dumps(result), flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it ends with the test, whatever ends that


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
