"""The served model as the gateway knows it: its text, its names, and the sampling that its authors advise."""

import time
from collections.abc import Sequence
from typing import Any

from deployments.api.common.errors import UnknownModel
from deployments.settings.api import SamplingDefaults
from specdec_core.errors import InvalidRequest, ModelError
from specdec_core.frontend.job import tokenize
from specdec_core.frontend.request import Request
from specdec_core.models.checkpoint import Checkpoint, fetch
from specdec_core.models.gguf import read_gguf
from specdec_core.settings import ModelSettings
from specdec_core.text.model import TextModel

# Each option has this name in generation_config.json too. The value is its key in a GGUF file.
ADVISED_OPTIONS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class ServedModel(TextModel):
    def __init__(
        self, settings: ModelSettings, *, names: Sequence[str] = (), sampling_defaults: SamplingDefaults = "openai"
    ) -> None:
        checkpoint = fetch(settings, weights=False)
        super().__init__(checkpoint)
        self.root = checkpoint.short_name
        self.names = tuple(dict.fromkeys(names)) or (self.root,)
        self.name = self.names[0]
        self._known_names = {*self.names, self.root, settings.model}
        self.loaded_at = int(time.time())
        advised = _advised_sampling(checkpoint) if sampling_defaults == "model" else {}
        self.sampling_defaults = {"temperature": 1.0} | advised  # on HTTP, for what a request leaves out

    def check_name(self, name: str | None) -> None:
        if name and name not in self._known_names:
            raise UnknownModel(f"this service has only {', '.join(map(repr, self.names))}, not {name!r}", "model")

    def tokenize(self, request: Request) -> list[int]:
        self.check_name(request.model)
        return tokenize(request, self)

    def detokenize(self, token_ids: Sequence[int], name: str | None) -> str:
        self.check_name(name)
        self.check_ids(token_ids, "tokens")
        return self.codec.decode(list(token_ids))


def _advised_sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.is_gguf:
        values = read_gguf(checkpoint.weight_files).header.metadata.values
        # The file holds 0.6 as the nearest 32-bit float.
        stated = {name: round(values[key], 6) for name, key in ADVISED_OPTIONS.items() if key in values}
    else:
        config = checkpoint.files.read_json("generation_config.json")
        stated = {name: config[name] for name in ADVISED_OPTIONS if name in config}
        if config.get("do_sample") is False:
            stated["temperature"] = 0
    try:
        return Request.parse(stated).model_dump(exclude_unset=True)
    except InvalidRequest as error:
        raise ModelError(f"{checkpoint.name} advises sampling that is not valid: {error}") from None
