"""Put models in the Hugging Face cache, for use offline."""

import argparse

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--without-weights", nargs="*", default=[], metavar="MODEL")
    arguments = parser.parse_args()
    for name in (*arguments.models, *arguments.without_weights):
        print(f"Fetching {name}", flush=True)
        try:
            fetch(ModelSettings(model=name), weights=name in arguments.models)
        except ModelError as error:
            raise SystemExit(str(error)) from None
