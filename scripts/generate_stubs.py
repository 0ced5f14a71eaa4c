"""Regenerate specdec_core/proto from protos/: python scripts/generate_stubs.py [NAME.proto ...]"""

import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent

# The stubs use no recent feature, but as generated they refuse any runtime older than the generator,
# and a GPU host often has one.
VERSION_CHECKS = re.compile(
    r"from google.protobuf import runtime_version[^\n]*\n"
    r"|_runtime_version\.ValidateProtobufRuntimeVersion\(.*?\n\)\n"
    r"|GRPC_GENERATED_VERSION = .*?\n    \)\n",
    re.DOTALL,
)


def generate(out: Path, names: list[str]) -> None:
    """Write the stubs of the named protos under `out`/specdec_core/proto."""
    includes = [f"-Ispecdec_core/proto={ROOT / 'protos'}", f"-I{files('grpc_tools') / '_proto'}"]
    outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
    if protoc.main(["protoc", *includes, *outputs, *(f"specdec_core/proto/{name}" for name in names)]):
        raise SystemExit("protoc failed")
    for stub in (out / "specdec_core/proto").glob("*_pb2*.py"):
        stub.write_text(VERSION_CHECKS.sub("", stub.read_text()))
    shutil.copy(ROOT / "protos/inference.proto", out / "specdec_core/proto")  # for clients in other languages


if __name__ == "__main__":
    generate(ROOT, sys.argv[1:] or [path.name for path in (ROOT / "protos").glob("*.proto")])
