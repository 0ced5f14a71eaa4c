"""The real target and draft, joined by their link, with a table look-up in place of each model's arithmetic.

`host_round` and `busy_device` run this file inside each checkout that they compare, so it imports nothing of this one.
It reads a `Case` from each line of its input, and answers with a line of `Figures`.
"""

import asyncio
import contextlib
import itertools
import json
import random
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from specdec_core.backends.interface import Output
from specdec_core.backends.network import SpecNetwork
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.request import SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings

VOCAB_SIZE = 128  # so small that picking a token takes no arithmetic to speak of
HIDDEN_SIZE = 16
PROMPT_LENGTH = 32
CONTEXT_LENGTH = 4096
ACCEPTANCE = 0.75  # the share of tokens after which the draft's table agrees with the target's
WARM_UP_ROUNDS = 5
LINK_TIMEOUT_S = 60
TARGET_THREAD, DRAFT_THREAD = "specdec-target", "specdec-draft"
MODEL_OPTIONS = {"device": "cpu", "kernel": "torch", "quantization": "none", "num_threads": 1, "kv_budget_mb": 64}
HOST_READS = {"cpu", "tolist", "item", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}


@dataclass(frozen=True)
class Case:
    num_streams: int
    depth: int
    num_rounds: int
    forward_s: float = 0.0  # how long the target's simulated device runs a forward


@dataclass(frozen=True)
class Figures:
    """Totals over the measured rounds. The times of threads and of the process are processor times."""

    num_rounds: int
    num_drafted: int
    wall_s: float
    busy_s: float
    target_s: float
    draft_s: float
    process_s: float


class SimulatedDevice:
    """One CUDA stream, simulated. Forwards run by themselves, one after another, and the host waits only to read."""

    def __init__(self) -> None:
        self.forward_s = 0.0
        self.num_waits = 0
        self.log: TextIO | None = None  # gets a line for each forward: when it ends, and its rows of logits
        self.idle_from_s = 0.0  # when the last queued forward ends
        self._queued_s = 0.0
        self._places, self._last_waited_for = itertools.count(1), 0

    @property
    def busy_s(self) -> float:
        return self._queued_s - max(0.0, self.idle_from_s - time.monotonic())

    def launch(self, num_rows: int) -> None:
        self.idle_from_s = max(time.monotonic(), self.idle_from_s) + self.forward_s
        self._queued_s += self.forward_s
        if self.log:
            self.log.write(f"[{self.idle_from_s}, {num_rows}]\n")

    def mark(self) -> tuple[int, float]:
        """The end of the work queued so far: its place in the stream, and when it is reached."""
        return next(self._places), max(time.monotonic(), self.idle_from_s)

    def wait_for(self, place: int, reached_s: float) -> None:
        """A wait for a place before one that the host has waited for already is no synchronisation."""
        if place > self._last_waited_for:
            self._last_waited_for = place
            self.num_waits += 1
            time.sleep(max(0.0, reached_s - time.monotonic()))


DEVICES = {TARGET_THREAD: SimulatedDevice(), DRAFT_THREAD: SimulatedDevice()}


def own_device() -> SimulatedDevice:
    return DEVICES[threading.current_thread().name]


class SimulatedEvent:
    """In place of `torch.cuda.Event`."""

    def __init__(self, enable_timing: bool = False) -> None:
        self.place, self.reached_s = 0, 0.0

    def record(self) -> None:
        self.place, self.reached_s = own_device().mark()

    def query(self) -> bool:
        return time.monotonic() >= self.reached_s

    def synchronize(self) -> None:
        own_device().wait_for(self.place, self.reached_s)

    def elapsed_time(self, end: "SimulatedEvent") -> float:
        return 1000 * (end.reached_s - self.reached_s)


class SimulatedTensor(torch.Tensor):
    """A tensor on the simulated device, like all that is computed from it. A read waits for the queued forwards."""

    is_cpu = False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name not in HOST_READS and not (name == "to" and args[1:2] == ("cpu",)):
            return super().__torch_function__(function, types, args, kwargs)
        if not kwargs.get("non_blocking"):
            own_device().wait_for(*own_device().mark())
        with torch._C.DisableTorchFunctionSubclass():
            return function(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs)


def logit_tables() -> dict[str, torch.Tensor]:
    """Each model's logits after each token. The target goes through the whole vocabulary in a shuffled cycle."""
    cycle = random.Random(0).sample(range(VOCAB_SIZE), VOCAB_SIZE)
    successors = torch.empty(VOCAB_SIZE, dtype=torch.int64)
    successors[cycle] = torch.tensor(cycle).roll(-1)
    target = torch.nn.functional.one_hot(successors, VOCAB_SIZE) * 10.0
    is_right = torch.arange(VOCAB_SIZE) < ACCEPTANCE * VOCAB_SIZE
    return {TARGET_THREAD: target, DRAFT_THREAD: torch.where(is_right[:, None], target, target.roll(1, 1))}


@contextlib.contextmanager
def without_arithmetic(*, simulates_device: bool) -> Iterator[None]:
    tables = logit_tables()

    def forward(network: SpecNetwork, batch: Any, cache: Any) -> Output:
        table, token_ids = tables[threading.current_thread().name], batch.token_ids.as_subclass(torch.Tensor)
        logits = table.index_select(0, token_ids.index_select(0, batch.logit_rows))
        if simulates_device:
            own_device().launch(len(logits))
            logits = logits.as_subclass(SimulatedTensor)
        return Output(logits, None)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(SpecNetwork, "forward", forward))
        if simulates_device:
            patches.enter_context(mock.patch("torch.cuda.Event", SimulatedEvent))
            patches.enter_context(mock.patch("torch.cuda.is_initialized", lambda: True))
        yield


@contextlib.contextmanager
def logging_device(forward_s: float, log: str) -> Iterator[None]:
    """Give the calling thread's model a simulated device that logs its forwards, for `busy_service`."""
    with without_arithmetic(simulates_device=True), open(log, "w", buffering=1) as file:
        own_device().forward_s, own_device().log = forward_s, file
        yield


def save_model(folder: Path) -> None:
    """A Llama of one layer, whose weights are never used."""
    sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": HIDDEN_SIZE, "vocab_size": VOCAB_SIZE}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": CONTEXT_LENGTH}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    matrices = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    shapes = {f"layers.0.{name}_proj": (HIDDEN_SIZE, HIDDEN_SIZE) for name in matrices}
    shapes |= dict.fromkeys(norms, (HIDDEN_SIZE,)) | {"embed_tokens": (VOCAB_SIZE, HIDDEN_SIZE)}
    save_file(
        {f"model.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    Tokenizer(models.BPE({f"<{token}>": token for token in range(VOCAB_SIZE)}, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


@contextlib.asynccontextmanager
async def linked_target(folder: Path) -> AsyncIterator[TargetWorker]:
    """The plain torch back end, as on a GPU, verifies chains of guesses and no trees."""
    save_model(folder)
    model = ModelSettings(model=str(folder), **MODEL_OPTIONS)
    token = uuid.uuid4().hex
    server = DraftServer(model, token=token)
    speculation = SpeculationSettings(drafters=("model",), ahead="off")
    worker = TargetWorker(model, BatchSettings(), speculation, link_token=token)
    async with contextlib.AsyncExitStack() as running:
        for replica in (server, worker):
            running.push_async_callback(replica.stop)
            await replica.start()
        worker.connect_draft(f"127.0.0.1:{server.port}")
        async with asyncio.timeout(LINK_TIMEOUT_S):
            while worker.snapshot().link.state != "up":
                await asyncio.sleep(0.01)
        yield worker


def read_clocks(worker: TargetWorker, num_drafted: int) -> list[float]:
    """In the order of `Figures`."""
    threads = {thread.name: thread.ident for thread in threading.enumerate()}
    thread_s = [time.clock_gettime(time.pthread_getcpuclockid(threads[name])) for name in DEVICES]
    busy_s = DEVICES[TARGET_THREAD].busy_s
    return [worker.snapshot().num_forwards, num_drafted, time.monotonic(), busy_s, *thread_s, time.process_time()]


async def measure(worker: TargetWorker, case: Case) -> Figures:
    """Measure rounds in which all the streams decode, once the last to start has warmed up."""
    DEVICES[TARGET_THREAD].forward_s = case.forward_s
    readings: list[list[float]] = []
    num_warm, is_done = 0, asyncio.Event()

    async def stream(number: int) -> None:
        nonlocal num_warm
        name, prompt_ids = uuid.uuid4().hex, tuple(random.Random(number).choices(range(VOCAB_SIZE), k=PROMPT_LENGTH))
        request = SequenceRequest(
            sequence_id=name, prompt_ids=prompt_ids, max_tokens=CONTEXT_LENGTH - PROMPT_LENGTH, depth=case.depth
        )
        count = num_drafted = 0
        async with contextlib.aclosing(worker.generate(request)) as updates:
            async for update in updates:
                count += 1
                num_warm += count == WARM_UP_ROUNDS
                if number == 0 and num_warm == case.num_streams:
                    num_drafted += update.round.num_drafted
                    if not readings or worker.snapshot().num_forwards >= readings[0][0] + case.num_rounds:
                        readings.append(read_clocks(worker, num_drafted))
                if len(readings) == 2:
                    is_done.set()
                if is_done.is_set():
                    return

    await asyncio.gather(*map(stream, range(case.num_streams)))
    return Figures(*(end - start for start, end in zip(*readings, strict=True)))


async def serve(*, simulates_device: bool) -> None:
    with without_arithmetic(simulates_device=simulates_device), tempfile.TemporaryDirectory() as folder:
        async with linked_target(Path(folder)) as worker:
            while line := await asyncio.to_thread(sys.stdin.readline):
                print(json.dumps(asdict(await measure(worker, Case(**json.loads(line))))), flush=True)


if __name__ == "__main__":
    asyncio.run(serve(simulates_device="--simulate-device" in sys.argv))
