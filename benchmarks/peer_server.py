"""Puts a library behind just enough of the OpenAI API for `specdec profile --peer` to time it. Greedy chat only.

python -m benchmarks.peer_server transformers --port 8101 --dtype bfloat16    its models: plain, assisted, lookup
python -m benchmarks.peer_server engine --port 8102                           specdec in one process, without Ray
"""

import argparse
import asyncio
import json
import secrets
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import torch
import transformers
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from benchmarks import DRAFT, TARGET
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings

Generate = Callable[[str, list[int], int], AsyncIterator[list[int]]]  # (model, prompt, max tokens) -> runs of tokens


class Streamer(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.runs: asyncio.Queue[list[int] | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def put(self, value: torch.Tensor) -> None:
        self._loop.call_soon_threadsafe(self.runs.put_nowait, value.flatten().tolist())

    def end(self) -> None:
        self._loop.call_soon_threadsafe(self.runs.put_nowait, None)


def load_transformers(dtype: str) -> Generate:
    target, draft = (transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (TARGET, DRAFT))
    modes: dict[str, Any] = {
        "plain": {},
        "assisted": {"assistant_model": draft},
        "lookup": {"prompt_lookup_num_tokens": 3},
    }

    async def generate(mode: str, prompt_ids: list[int], max_tokens: int) -> AsyncIterator[list[int]]:
        ids, streamer = torch.tensor([prompt_ids]), Streamer()
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": max_tokens, "do_sample": False}
        task = asyncio.create_task(asyncio.to_thread(target.generate, ids, streamer=streamer, **options, **modes[mode]))
        task.add_done_callback(lambda _: streamer.end())
        await streamer.runs.get()  # the prompt
        while run := await streamer.runs.get():
            yield run
        await task

    return generate


async def load_engine(eos_token_id: int) -> Generate:
    token = secrets.token_hex()
    draft = DraftServer(ModelSettings(model=DRAFT), token=token)
    target = TargetWorker(ModelSettings(model=TARGET), BatchSettings(), SpeculationSettings(), link_token=token)
    await draft.start()
    await target.start()
    target.connect_draft(f"127.0.0.1:{draft.port}")

    async def generate(_: str, prompt_ids: list[int], max_tokens: int) -> AsyncIterator[list[int]]:
        name = uuid.uuid4().hex
        sampling = SamplingOptions(stop_token_ids=frozenset({eos_token_id}))
        request = SequenceRequest(
            sequence_id=name, prompt_ids=tuple(prompt_ids), max_tokens=max_tokens, sampling=sampling, cache_salt=name
        )
        async for update in target.generate(request):
            yield list(update.token_ids)

    return generate


def create_app(generate: Generate, tokenizer: Any) -> FastAPI:
    app = FastAPI()

    async def events(body: dict[str, Any]) -> AsyncIterator[str]:
        prompt_ids = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
        async for run in generate(body["model"], prompt_ids, body["max_tokens"]):
            choice = {"delta": {"content": tokenizer.decode(run, skip_special_tokens=True)}, "token_ids": run}
            yield f"data: {json.dumps({'choices': [choice]})}\n\n"
        yield f"data: {json.dumps({'choices': [{'finish_reason': 'stop'}]})}\n\n"

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"data": [{"id": "plain"}]}

    @app.post("/v1/chat/completions")
    def chat(body: dict[str, Any]) -> StreamingResponse:
        return StreamingResponse(events(body), media_type="text/event-stream")

    return app


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=["transformers", "engine"])
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--dtype", default="bfloat16", help="of transformers")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    generate = await load_engine(tokenizer.eos_token_id) if args.library == "engine" else load_transformers(args.dtype)
    await uvicorn.Server(uvicorn.Config(create_app(generate, tokenizer), port=args.port, log_level="warning")).serve()


if __name__ == "__main__":
    asyncio.run(main())
