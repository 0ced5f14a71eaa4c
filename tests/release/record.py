"""Records a release's examples, and the files that it stores for its users. From the root of its checkout:

    python -m tests.release.record tests/release/COMMIT

It runs a short profile and a batch on SmolLM2-135M. The tests find the new folder by themselves.
"""

import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from deployments.settings.config import parse_config
from tests.manual.examples import read_examples

SPECDEC = [sys.executable, "-c", "from deployments.cli import main; main()"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROFILE_FLAGS = ["--target", MODEL, "--draft", MODEL, "--settings", "fixed:2,auto", "--num-prompts", "2"]
PROFILE_FLAGS += ["--max-tokens", "8", "--warm-up", "0"]
CHANGED_SETTINGS = {
    "target": {"model": MODEL, "revision": "0123", "kernel": "native", "kv_dtype": "int8", "context_length": 2048},
    "draft": {"model": MODEL, "resources": {"custom": {"draft_node": 1}}, "autoscaling": {"min_replicas": 0}},
    "speculation": {"policy": "fixed", "max_depth": 6, "drafters": ["model", "ngram"]},
    "link": {"cert_file": "draft.pem", "key_file": "draft.key"},
    "state_dir": "state",
    "api_key": "an-example",
}
BATCH_BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 6},
    "/v1/completions": {"prompt": "The capital of Peru is", "max_tokens": 3},
}


def record_examples(folder: Path) -> None:
    examples = [dataclasses.asdict(example) for example in read_examples(Path())]
    (folder / "examples.json").write_text(json.dumps(examples, indent=1) + "\n")


def record_configs(folder: Path) -> None:
    config = parse_config(CHANGED_SETTINGS)
    (folder / "every_key.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
    for name in ("specdec.yaml", "serve.yaml"):
        shutil.copy(Path("deployments/configs", name), folder)


def record_profile(folder: Path, scratch: Path) -> None:
    subprocess.run([*SPECDEC, "profile", *PROFILE_FLAGS, "--out", scratch, "--state-dir", scratch], check=True)
    (folder / "profile_flags.json").write_text(json.dumps(PROFILE_FLAGS, indent=1) + "\n")
    for name in ("results.json", "coordinator.json"):
        shutil.copyfile(scratch / name, folder / name)


def record_batch(folder: Path) -> None:
    requests = [
        {"custom_id": f"request-{number}", "method": "POST", "url": url, "body": body | {"temperature": 0}}
        for number, (url, body) in enumerate(BATCH_BODIES.items())
    ]
    (folder / "batch_in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    files = [folder / "batch_in.jsonl", "--out", folder / "batch_out.jsonl"]
    subprocess.run([*SPECDEC, "batch", *files, "--target", MODEL, "--draft", "none"], check=True)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        record_examples(out)
        record_configs(out)
        record_profile(out, Path(temporary))
        record_batch(out)
