"""What the interpreter cannot show: that Triton's compiler accepts the kernels, down to machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import needs_triton

ROOT = Path(__file__).parents[4]
SMALLEST_SHARED_BYTES = 99 << 10  # for one program, among the cards that have bfloat16
KERNELS = {"store", "attend_split", "merge_splits", "_add_and_norm", "_gate", "_rotate_heads"}
KERNELS |= {"_multiply", "_advance", "_keep_inputs", "_draw"}


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert all(kernel["cubin_bytes"] and kernel["shared_bytes"] <= SMALLEST_SHARED_BYTES for kernel in kernels)
