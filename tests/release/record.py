"""Records what a release made public, and the files that it writes. From the root of that release's checkout:

    PYTHONPATH=. python THIS_FOLDER/record.py THIS_FOLDER/VERSION

It runs a short profile of SmolLM2-135M on a local Ray. The tests find the new folder by themselves.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import surface
import yaml

from tests import tiny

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
MENTIONS = {
    "import paths": r"(?<![\w/])(?:specdec_core|deployments|grpc_health)(?:\.\w+)+(?::\w+)?",
    "modules to run": r"python -m (benchmarks\.\w+)",
    "files": r"(?:deployments/configs|protos|scripts)/\w+\.\w+|cluster\.yaml",
    "make targets": r"(?m)(?:^|`)make (\w+)",
    "variables": r"SPECDEC_[A-Z_]+",
    "metrics": r"specdec:[a-z]\w+",
}


def record_surface(folder: Path, scratch: Path) -> None:
    target = tiny.save(tiny.build(), scratch / "target")
    parts = {name: dict(describe()) for name, describe in surface.WITHOUT_MODELS.items()}
    _write(folder / "surface.json", parts | {"http": dict(surface.http(target, target))})


def record_mentions(folder: Path) -> None:
    """What the docs and manifests tell a user to type, import or query."""
    files = [
        Path("README.md"),
        Path("cluster.yaml"),
        *Path("docs").glob("*.md"),
        *Path("deployments/configs").iterdir(),
    ]
    text = "\n".join(file.read_text() for file in files)
    _write(folder / "mentions.json", {kind: sorted(set(re.findall(form, text))) for kind, form in MENTIONS.items()})


def record_configs(folder: Path) -> None:
    config = surface.internal("settings.config").parse_config(CHANGED_SETTINGS)
    (folder / "every_key.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
    for name in ("specdec.yaml", "serve.yaml"):
        shutil.copy(Path("deployments/configs", name), folder)


def record_profile(folder: Path, scratch: Path) -> None:
    command = [sys.executable, "-c", "from deployments.cli import main; main()", "profile", *PROFILE_FLAGS]
    subprocess.run([*command, "--out", scratch, "--state-dir", scratch], check=True)
    _write(folder / "profile_flags.json", PROFILE_FLAGS)
    for name in ("results.json", "coordinator.json"):
        shutil.copyfile(scratch / name, folder / name)


def _write(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        record_mentions(out)
        record_configs(out)
        record_surface(out, Path(temporary))
        record_profile(out, Path(temporary))
