import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ABSENT_FROM_A_GPU_HOST = ("ray", "pydantic", "fastapi", "llguidance", "grpc_health", "grpc_reflection")


@pytest.mark.slow
def test_the_benchmark_runs_with_only_what_a_gpu_host_has(tmp_path):
    hidden = (*ABSENT_FROM_A_GPU_HOST, "triton")  # which the CPU must not need
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    output = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout
    for row in ("transformers' generate", "Plain decoding", "Memory bandwidth", "Width 8 over width 1", "Draft step"):
        assert re.search(rf"^{row} +-?\d+\.\d", output, re.MULTILINE), output
    assert output.count("not judged off a GPU") == 2
    assert "The weights are random" in output
