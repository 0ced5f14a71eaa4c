"""Put models in the Hugging Face cache, for use offline: python scripts/download_models.py MODEL ..."""

import sys

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings

if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f"Fetching {name}", flush=True)
        try:
            fetch(ModelSettings(model=name))
        except ModelError as error:
            raise SystemExit(str(error)) from None
