"""Sums the counters and histograms of all gateways.

Each gateway keeps the latest counts that it has heard of every other. So any of them can answer a scrape, and the
totals do not fall when one stops.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

SampleId = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels


class Counts(NamedTuple):
    version: int
    families: dict[str, dict[SampleId, float]]


class ServiceTotals:
    def __init__(self, gateway_id: str, own: Collector) -> None:
        """`own` has counters and histograms only."""
        self.by_gateway = {gateway_id: Counts(0, {})}
        self._id = gateway_id
        self._own = own

    def refresh(self) -> bool:
        """Bring this gateway's entry up to date, and say whether it changed."""
        families = {
            family.name: {(sample.name, tuple(sample.labels.items())): sample.value for sample in family.samples}
            for family in self._own.collect()
        }
        last = self.by_gateway[self._id]
        if has_changed := families != last.families:
            self.by_gateway[self._id] = Counts(last.version + 1, families)
        return has_changed

    def merge(self, by_gateway: Mapping[str, Counts]) -> None:
        for gateway_id, counts in by_gateway.items():
            if gateway_id not in self.by_gateway or counts.version > self.by_gateway[gateway_id].version:
                self.by_gateway[gateway_id] = counts

    def collect(self) -> Iterator[Metric]:
        for family in self._own.collect():
            values: dict[SampleId, list[float]] = {}
            for counts in self.by_gateway.values():
                for sample_id, value in counts.families.get(family.name, {}).items():
                    values.setdefault(sample_id, []).append(value)
            total = Metric(family.name, family.documentation, family.type)
            for (name, labels), each in values.items():
                total.add_sample(name, dict(labels), min(each) if name.endswith("_created") else sum(each))
            yield total
