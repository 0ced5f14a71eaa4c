"""The served model as the gateway knows it: its text, its names, and the sampling that its authors advise."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from deployments.api.common.errors import UnknownModel
from deployments.settings.api import SamplingDefaults
from specdec_core.errors import InvalidRequest
from specdec_core.files import read_text
from specdec_core.frontend import limits
from specdec_core.frontend.job import tokenize
from specdec_core.frontend.request import Request
from specdec_core.models.checkpoint import Checkpoint, fetch
from specdec_core.settings import ModelSettings
from specdec_core.text.model import TextModel

logger = logging.getLogger("ray.serve.specdec")


class ServedModel(TextModel):
    def __init__(
        self, settings: ModelSettings, *, names: Sequence[str] = (), sampling_defaults: SamplingDefaults = "openai"
    ) -> None:
        checkpoint = fetch(settings, weights=False)
        super().__init__(checkpoint, settings.chat_template and read_text(settings.chat_template))
        self.root = checkpoint.short_name
        self.names = tuple(dict.fromkeys(names)) or (self.root,)
        self.name = self.names[0]
        self._known_names = {*self.names, self.root, settings.model}
        for note in self.notes:
            logger.warning("%s", note)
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
        if len(token_ids) > (limit := limits.max_detokenized(self.context_length)):
            raise InvalidRequest(f"holds {len(token_ids)} tokens, over the limit of {limit}", "tokens")
        self.check_ids(token_ids, "tokens")
        return self.codec.decode(list(token_ids))


def _advised_sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's sampling defaults, without any that no request could have."""
    advised = {}
    for name, value in checkpoint.sampling_defaults.items():
        try:
            advised[name] = getattr(Request.parse({name: value}), name)
        except InvalidRequest as error:
            logger.warning("%s advises sampling that is not valid, and is not used: %s", checkpoint.name, error)
    return advised
