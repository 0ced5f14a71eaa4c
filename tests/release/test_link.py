"""A target and a draft of the first release each work with today's other side. Its code comes from git's history."""

import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests import pair

COMMIT = "4a50501"
SAMPLING = {"temperature": 0.8, "seed": 5, "presence_penalty": 0.3}


@pytest.fixture
def checkout(tmp_path):
    command = ["git", "archive", COMMIT, "specdec_core"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout has no history back to {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.slow
async def test_each_side_takes_turns_with_the_other_of_the_release(checkout, tiny_target, tiny_draft):
    asked, timings = pair.request(max_tokens=48, **SAMPLING), []
    async with (
        pair.draft(tiny_draft) as server,
        pair.target(tiny_target, on_measurement=lambda measurement: timings.extend(measurement.timings)) as worker,
    ):
        job = {"target": tiny_target, "draft": tiny_draft, "token": pair.TOKEN, "port": server.port}
        job |= {"prompt_ids": asked.prompt_ids, "max_tokens": asked.max_tokens, "sampling": SAMPLING}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, Path(__file__).with_name("old_pair.py"), json.dumps(job)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout)},
        )
        try:
            old = json.loads(await process.stdout.readline())
            await pair.link(worker, old["port"])
            plain = await pair.run(worker, asked)
            new = await pair.run(worker, pair.again(asked, depth=3, ahead="on"))
        finally:
            process.kill()
            await process.wait()
    assert Path(old["code"]).is_relative_to(checkout)
    assert old["token_ids"] == new.token_ids == plain.token_ids
    assert old["num_accepted"] and new.num_accepted
    assert timings and not any(timing.num_ahead or timing.is_late for timing in timings)
