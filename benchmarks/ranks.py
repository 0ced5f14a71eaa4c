"""Two gloo ranks on a core each, against one rank on one core: python -m benchmarks.ranks

Memory is each process's peak once loaded. Then the two take turns on each prompt, and last, a draft serves the ranks.
"""

import argparse
import asyncio
import contextlib
import os
import secrets
from pathlib import Path

import psutil

from benchmarks import DRAFT, TARGET
from benchmarks.engine import answer, chat_request, started
from deployments.profile.prompts import BUILT_IN, read_prompts
from deployments.profile.ratios import paired_ratio, rate
from specdec_core.draft_server.server import DraftServer
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings


def peak_gb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def pin(process: psutil.Process, core: int) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, {core})


async def main(args: argparse.Namespace) -> None:
    settings = {"model": args.target, "quantization": args.quantization, "num_threads": 1, "device": "cpu"}
    checkpoint, this, token = fetch(ModelSettings(model=args.target)), psutil.Process(), secrets.token_hex()
    prompts, cores = read_prompts(args.prompts)[: args.num_prompts], sorted(os.sched_getaffinity(0))
    async with contextlib.AsyncExitStack() as stack:
        two = await stack.enter_async_context(started(ModelSettings(**settings, tensor_parallel=2), link_token=token))
        (follower,) = this.children()
        print(f"Peak memory: rank 0 {peak_gb(this):.2f} GB, rank 1 {peak_gb(follower):.2f} GB")
        one = await stack.enter_async_context(started(ModelSettings(**settings)))
        pin(this, cores[0])
        pin(follower, cores[1])
        pairs = [
            [await answer(each, chat_request(checkpoint, p, args.max_tokens, depth=0)) for each in (two, one)]
            for p in prompts
        ]
        speeds = [rate([pair[index].sample for pair in pairs]) for index in (0, 1)]
        ratio = paired_ratio([(ours.sample, other.sample) for ours, other in pairs])
        print(f"Two ranks {speeds[0]:.2f} tokens/s, one {speeds[1]:.2f}: {ratio} times")
        print(f"Equal to one rank at depth 0: {sum(a.token_ids == b.token_ids for a, b in pairs)} of {len(pairs)}")

        server = DraftServer(ModelSettings(model=args.draft, num_threads=1), token=token)
        stack.push_async_callback(server.stop)
        await server.start()
        two.connect_draft(f"127.0.0.1:{server.port}")
        while two.snapshot().link.state != "up":
            await asyncio.sleep(0.05)
        drafted = [await answer(two, chat_request(checkpoint, p, args.max_tokens, depth=4)) for p in prompts]
        num_equal = sum(ours.token_ids == pair[1].token_ids for ours, pair in zip(drafted, pairs, strict=True))
        print(f"At depth 4: {rate([each.sample for each in drafted]):.2f} tokens/s, {num_equal} of {len(pairs)} equal")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--num-prompts", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=32)
    asyncio.run(main(parser.parse_args()))
