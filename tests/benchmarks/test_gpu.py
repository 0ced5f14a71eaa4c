"""`make gpu` on a host that has torch, and little else of ours."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ABSENT = ("ray", "fastapi", "llguidance", "grpc_health", "grpc_reflection", "gguf", "chardet", "opentelemetry")
MOCK_VLLM = """
import sys, time
SamplingParams = dict

class LLM:
    def __init__(self, checkpoint, **options):
        assert "specdec_core" not in sys.modules and not options["enable_prefix_caching"]

    def generate(self, prompts, options, use_tqdm):
        time.sleep(options["max_tokens"] / 1000)
"""

pytestmark = pytest.mark.slow


def run_without(hidden, folder, *arguments):
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    environment = os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout


def test_the_benchmark_runs_with_only_what_a_gpu_host_has(tmp_path):
    (tmp_path / "vllm.py").write_text(MOCK_VLLM)
    arguments = ("benchmarks.gpu", "--tiny", "--vllm-python", sys.executable)
    output = run_without((*ABSENT, "triton"), tmp_path, *arguments)  # a CPU must not need Triton
    counts = {"1 stream": 4, "3 streams": 3, "Prefill of 300": 3, "Memory bandwidth": 2, "4-bit over 16-bit": 1}
    assert {row: len(re.findall(rf"^  {row} +-?\d+\.\d", output, re.MULTILINE)) for row in counts} == counts, output
    assert output.count("not judged off a GPU") == 3 and output.count(", 32: ") == 2
    assert "The weights are random" in output


def test_so_do_the_tests(tmp_path):
    folders = ["tests/specdec_core/backends/cuda", "tests/specdec_core/sampling/test_sampler.py"]
    assert "1 passed" in run_without(ABSENT, tmp_path, "pytest", *folders, "-k", "whole_round and llama and none")
