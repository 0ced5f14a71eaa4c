"""The gateway's end: what it knows of one target, and the sequences that it has there."""

from deployments.service.feed.channel import Channel
from deployments.service.feed.messages import AbortSequence, QueueLength, StartSequence, TargetHello, UpdateBatch
from deployments.service.feed.prefixes import PrefixIndex


class RemoteTarget:
    def __init__(self, channel: Channel, hello: TargetHello, first: UpdateBatch) -> None:
        self.replica_id = hello.replica_id
        self.max_length = hello.max_length
        self.prefixes = PrefixIndex(hello.max_prefix_hashes)
        self.sequence_ids: set[str] = set()  # this gateway's
        self._channel = channel
        self._num_waiting = 0
        self.update(first)

    @property
    def load(self) -> int:
        """The sequences that it holds, for all gateways."""
        return self.latest.num_foreign + len(self.sequence_ids)

    @property
    def takes_work(self) -> bool:
        return not (self.latest.is_draining or self.latest.fault)

    @property
    def has_drained(self) -> bool:
        return self.latest.is_draining and not self.sequence_ids

    def update(self, batch: UpdateBatch) -> None:
        self.latest = batch
        for hashes in batch.prefixes:
            self.prefixes.add(hashes)

    def start(self, start: StartSequence) -> None:
        self.sequence_ids.add(start.request.sequence_id)
        self.prefixes.add(start.prefix_hashes)
        self._channel.send(start)

    def abort(self, sequence_id: str) -> None:
        self._channel.send(AbortSequence(sequence_id))

    def report_waiting(self, num_sequences: int) -> None:
        if num_sequences != self._num_waiting:
            self._num_waiting = num_sequences
            self._channel.send(QueueLength(num_sequences))
