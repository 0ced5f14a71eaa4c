"""`make gpu` on a host that has torch, and little else of ours."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ABSENT = (
    "ray",
    "pydantic",
    "fastapi",
    "llguidance",
    "grpc_health",
    "grpc_reflection",
    "gguf",
    "chardet",
    "opentelemetry",
)

pytestmark = pytest.mark.slow


def run_without(hidden, folder, *arguments):
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    environment = os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout


def test_the_benchmark_runs_with_only_what_a_gpu_host_has(tmp_path):
    output = run_without((*ABSENT, "triton"), tmp_path, "benchmarks.gpu", "--tiny")  # a CPU must not need Triton
    for row in ("transformers' generate", "Plain decoding", "Memory bandwidth", "4-bit over 16-bit", "Draft step"):
        assert re.search(rf"^{row} +-?\d+\.\d", output, re.MULTILINE), output
    assert output.count("not judged off a GPU") == 3 and output.count(", 32: ") == 2
    assert "The weights are random" in output


def test_so_do_the_tests(tmp_path):
    folders = ["tests/specdec_core/backends/cuda", "tests/specdec_core/sampling/test_sampler.py"]
    assert "1 passed" in run_without(ABSENT, tmp_path, "pytest", *folders, "-k", "whole_round and llama and none")
