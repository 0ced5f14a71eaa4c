"""The script by which a local Ray starts a worker: it sets the worker's environment variables, and becomes it.

Ray's own script does the same, but first imports all of Ray, which doubles each replica's time to start Python.
"""

import argparse
import json
import os
import sys

PRELOAD_VARIABLE = "SPECDEC_WORKER_PRELOAD"  # the raylet does not pass LD_PRELOAD itself on


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", type=json.loads, default={}, dest="context")
    parser.add_argument("--language")
    known, command = parser.parse_known_args()
    env = os.environ | (known.context.get("env_vars") or {})
    if library := env.get(PRELOAD_VARIABLE):
        env["LD_PRELOAD"] = f"{env.get('LD_PRELOAD', '')} {library}".strip()
    os.execve(sys.executable, [sys.executable, *command], env)


if __name__ == "__main__":
    main()
