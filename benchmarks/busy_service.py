"""How busy a simulated GPU is kept by the whole service: python -m benchmarks.busy_service

This is `busy_device`'s simulation inside `specdec serve`, with a gRPC client in this process. The client, Ray's proxy
and the gateway each need a core at 64 streams. On fewer they take the target's time, and the figure shows that.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import harness, host_stand_in
from benchmarks.busy_device import FORWARD_S
from benchmarks.servers import HOST, SPECDEC, THIS_CHECKOUT, Servers, free_port
from deployments.profile.report import markdown_table
from specdec_core.client import AsyncClient
from specdec_core.errors import SpecdecError

NUM_TOKENS = 800
# Python runs this at the start of each of the service's processes. It acts only in the one that has the model's thread.
SITE_HOOK = """
import threading

def run(thread, run=threading.Thread.run):
    if thread.name != {thread!r}:
        return run(thread)
    from benchmarks.host_stand_in import logging_device
    with logging_device({forward_s!r}, {log!r}):
        run(thread)

threading.Thread.run = run
"""


class SimulatedService(Servers):
    def start(self, folder: Path, log: Path, runtime: str) -> str:
        """Returns its gRPC address."""
        (model := folder / "model").mkdir()
        host_stand_in.save_model(model)
        hook = SITE_HOOK.format(thread=host_stand_in.TARGET_THREAD, forward_s=FORWARD_S, log=str(log))
        (folder / "sitecustomize.py").write_text(hook)
        config = {"runtime": runtime, "http_port": free_port(), "grpc_port": free_port(), "state_dir": str(folder)}
        config |= {"target": {"model": str(model), **host_stand_in.MODEL_OPTIONS}, "draft": {"model": "none"}}
        (file := folder / "config.json").write_text(json.dumps(config | {"speculation": {"max_depth": 0}}))
        environment = {"PYTHONPATH": f"{THIS_CHECKOUT}{os.pathsep}{folder}", "CUDA_VISIBLE_DEVICES": ""}
        self._start([*SPECDEC, "serve", "--config", str(file)], config["http_port"], environment)
        return f"{HOST}:{config['grpc_port']}"


async def measure(client: AsyncClient, log: Path, num_streams: int) -> dict[str, object]:
    """Measure from the first forward that holds all the streams to the last."""

    async def read(number: int) -> None:
        async for _ in client.stream([number] * host_stand_in.PROMPT_LENGTH, max_tokens=NUM_TOKENS, temperature=0):
            pass

    num_earlier = len(log.read_text().splitlines())
    await asyncio.gather(*map(read, range(num_streams)))
    forwards = [json.loads(line) for line in log.read_text().splitlines()[num_earlier:]]
    full = [index for index, (_, num_rows) in enumerate(forwards) if num_rows == num_streams]
    if len(full) < 2:
        raise SpecdecError(f"the {num_streams} streams never ran together: the machine is too slow or too busy.")
    round_s = (forwards[full[-1]][0] - forwards[full[0]][0]) / (full[-1] - full[0])
    return {"Streams": num_streams, "Round, ms": f"{1000 * round_s:.2f}", "Device busy": f"{FORWARD_S / round_s:.1%}"}


async def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--runtime", choices=("ray", "embedded"), default="ray")
    runtime = parser.parse_args().runtime
    with tempfile.TemporaryDirectory(prefix="specdec-busy-") as folder, SimulatedService() as service:
        log = Path(folder, "forwards.jsonl")
        print("Starting the service", file=sys.stderr)
        async with AsyncClient(service.start(Path(folder), log, runtime)) as client:
            rows = [await measure(client, log, num_streams) for num_streams in (1, 64)]
    print(f"A simulated device, whose forward takes {1000 * FORWARD_S:.0f} ms\n\n{markdown_table(rows)}")


if __name__ == "__main__":
    harness.run(main)
