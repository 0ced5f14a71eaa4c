"""What the interpreter cannot show: that the kernels compile to sound machine code, at real models' shapes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import needs_triton

pytestmark = needs_triton

ROOT = Path(__file__).parents[4]
SMALLEST_SHARED_BYTES = 99 << 10  # for one program, among the cards that have bfloat16
MODELS = ("dense_8b", "routed_30b", "recurrent_layers")
LAUNCHES = {80: (*MODELS, "other_formats"), 89: MODELS, 90: (*MODELS, "other_formats"), 100: MODELS, 120: MODELS}


def launched_kernels():
    """The Triton functions of the source that some code launches on a grid."""
    source = "".join(path.read_text() for path in (ROOT / "specdec_core/backends/cuda").glob("*.py"))
    names = re.findall(r"^@triton\.jit.*\ndef (\w+)", source, re.MULTILINE)
    return {name for name in names if re.search(rf"\b{name}\[", source)}


@pytest.mark.slow
@pytest.mark.parametrize("capability", LAUNCHES)
def test_every_kernel_compiles_within_shared_memory_and_spills_in_no_inner_loop(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), *LAUNCHES[capability]]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SMALLEST_SHARED_BYTES] == []
    assert [kernel for kernel in kernels if kernel["spills_in_loops"]] == []
    assert [kernel for kernel in kernels if kernel["name"] == "_multiply" and kernel["integer_conversions"]] == []


def test_only_a_spill_in_an_inner_loop_is_counted():
    from tests.specdec_core.backends.cuda.compile_kernels import spills_in_loops

    sass = """
        /*0000*/  STL [R1], R2 ;
        /*0010*/  STL [R1], R2 ;
        /*0020*/  LDL.64 R2, [R1] ;
        /*0030*/  @P0 BRA 0x20 ;
        /*0040*/  FADD R2, R2, R3 ;
        /*0050*/  @P1 BRA 0x10 ;
    """
    assert spills_in_loops(sass) == 1
    assert spills_in_loops(sass.replace("FADD", "HMMA.16816.F32.BF16")) == 2
