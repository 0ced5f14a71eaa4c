"""Two gloo ranks on a core each, against one rank on one core: python -m benchmarks.ranks

Memory is each process's peak once loaded. The two ranks run a second time with a draft, at depth 4.
"""

import contextlib
import os
import secrets
from dataclasses import replace

import psutil

from benchmarks import harness
from benchmarks.engine import answer, chat_request, link, peak_gb, started
from benchmarks.harness import Contender
from deployments.profile.prompts import Prompt
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings


def pin(process: psutil.Process, core: int) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, {core})


async def main() -> None:
    parser = harness.new_parser(__doc__)
    harness.add_models(parser)
    harness.add_prompts(parser, num_prompts=5, max_tokens=32)
    args = parser.parse_args()
    model = ModelSettings(model=args.target, quantization=args.quantization, num_threads=1, device="cpu")
    checkpoint, this, token = fetch(model), psutil.Process(), secrets.token_hex()

    def at_depth(worker: TargetWorker, depth: int) -> Contender[Prompt]:
        return lambda prompt: answer(worker, chat_request(checkpoint, prompt, args.max_tokens, depth=depth))

    async with contextlib.AsyncExitStack() as stack:
        two = await stack.enter_async_context(started(replace(model, tensor_parallel=2), link_token=token))
        (follower,) = this.children()
        print(f"Peak memory: rank 0 {peak_gb(this.pid):.2f} GB, rank 1 {peak_gb(follower.pid):.2f} GB")
        one = await stack.enter_async_context(started(model))
        draft = DraftServer(ModelSettings(model=args.draft, num_threads=1), token=token)
        stack.push_async_callback(draft.stop)
        await draft.start()
        await link(two, draft.port)
        for process, core in zip((this, follower), sorted(os.sched_getaffinity(0)), strict=False):
            pin(process, core)
        contenders = {"one rank": at_depth(one, 0), "two": at_depth(two, 0), "two, depth 4": at_depth(two, 4)}
        print((await harness.take_turns(contenders, harness.chosen_prompts(args))).report())


if __name__ == "__main__":
    harness.run(main)
