"""The runner of a head that has no KV cache and attends to its target's, as a Gemma 4 assistant does."""

from collections.abc import Sequence

import torch

from specdec_core.backends.interface import Network, Output
from specdec_core.runner.interface import ForwardInput
from specdec_core.runner.paged import PagedRunner


class KvReader:
    """Implements `HeadLayer`. It reads the target's sequence of the same id, and keeps nothing itself."""

    has_kv = False
    guesses_per_forward = 1

    def __init__(self, network: Network, target: PagedRunner) -> None:
        self.network, self._target = network, target

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int:
        return len(reusable_ids)

    def length(self, sequence_id: str) -> int:
        return 0

    def reserve(self, sequence_id: str, length: int) -> bool:
        return True

    @torch.inference_mode()
    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        return self.network.forward(self._target.batch_for_kv_reader(inputs), self._target.cache)

    def truncate(self, sequence_id: str, length: int) -> None:
        pass

    def close(self, sequence_id: str) -> None:
        pass
