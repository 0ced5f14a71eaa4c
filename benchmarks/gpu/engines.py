"""The engines that are timed: specdec's target with its draft in another process, transformers, and vLLM."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import subprocess
import time
import uuid
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.workload import Generate
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import SpecdecError
from specdec_core.request import RoundRecord, SequenceRequest
from specdec_core.runner.interface import RunnerInfo
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings

LINK_TIMEOUT_S = 30.0
ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def draft_process(settings: ModelSettings, token: str) -> Iterator[tuple[int, RunnerInfo]]:
    """Serve a draft in a process of its own, and yield its port and its description."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve_draft, args=(settings, token, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    except EOFError:
        raise SpecdecError("the draft did not start. Its error is above.") from None
    finally:
        ours.close()
        process.join(LINK_TIMEOUT_S)


def _serve_draft(settings: ModelSettings, token: str, parent: Connection) -> None:
    async def serve() -> None:
        server = DraftServer(settings, token=token)
        await server.start()
        parent.send((server.port, server.info))
        await asyncio.to_thread(parent.poll, None)  # until the parent closes its end
        await server.stop()

    asyncio.run(serve())


class Target:
    """A target in this process, with blocking calls."""

    def __init__(self, loop: asyncio.Runner, worker: TargetWorker) -> None:
        self._loop, self.worker = loop, worker

    def generate(self, prompts: list[list[int]], num_tokens: int, depth: int = 0) -> list[RoundRecord]:
        """A `Generate`, which returns the rounds that verified `depth` draft tokens."""

        async def rounds(prompt_ids: list[int]) -> list[RoundRecord]:
            request = SequenceRequest(
                sequence_id=uuid.uuid4().hex, prompt_ids=tuple(prompt_ids), max_tokens=num_tokens, depth=depth
            )
            return [update.round async for update in self.worker.generate(request) if update.round]

        async def all_rounds() -> list[list[RoundRecord]]:
            return await asyncio.gather(*map(rounds, prompts))

        return [record for each in self._loop.run(all_rounds()) for record in each if record.num_drafted == depth]


@contextlib.contextmanager
def linked_target(settings: ModelSettings, port: int, token: str) -> Iterator[Target]:
    speculation = SpeculationSettings(drafters=("model",), ahead="off")
    worker = TargetWorker(settings, BatchSettings(), speculation, link_token=token)

    async def start() -> None:
        await worker.start()
        worker.connect_draft(f"127.0.0.1:{port}")
        deadline_s = time.monotonic() + LINK_TIMEOUT_S
        while (link := worker.snapshot().link).state != "up":
            if time.monotonic() > deadline_s:
                raise SpecdecError(f"the link to the draft is {link.state}. {link.detail}")
            await asyncio.sleep(0.01)

    with asyncio.Runner() as loop:
        try:
            loop.run(start())
            yield Target(loop, worker)
        finally:
            loop.run(worker.stop())


def transformers_generate(config: dict[str, Any], device: torch.device) -> Generate:
    import transformers

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config), dtype=dtype)

    def generate(prompts: list[list[int]], num_tokens: int) -> None:
        ids = torch.tensor(prompts, device=device)
        options = {"max_new_tokens": num_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()

    return generate


def vllm_speeds(python: Path, workload_name: str, checkpoint: Path) -> dict[str, float]:
    output = checkpoint.with_name("vllm.json")
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"  # vLLM runs tools of its environment, such as ninja
    environment = os.environ | {"PATH": path, "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    command = [python, "-m", "benchmarks.gpu.vllm_peer", workload_name, checkpoint, output]
    if subprocess.run(command, cwd=ROOT, env=environment).returncode:
        raise SpecdecError(f"vLLM did not run under {python}. Its error is above.")
    return json.loads(output.read_text())
