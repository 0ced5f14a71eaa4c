"""Prometheus metrics for the whole service: each gateway counts what passes through it, and asks for the rest."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deployments.api.common.backend import FinishedRequest
from deployments.service.gateway.totals import ServiceTotals
from specdec_core.request import RoundRecord

PREFIX = "specdec"
SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
DEPTHS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
MAX_POSITION = 32  # depth has no cap, but the number of label values must have one


class Metrics(Collector):
    def __init__(self, gateway_id: str = "") -> None:
        self._registry = CollectorRegistry()
        self.totals = ServiceTotals(gateway_id, self._registry)
        self._status: Mapping[str, Any] | None = None
        self._requests = self._counter("requests", "Requests, by how they ended.", "outcome")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens.")
        self._cached_tokens = self._counter("cached_prompt_tokens", "Prompt tokens found in the prefix cache.")
        self._output_tokens = self._counter("generation_tokens", "Output tokens.")
        self._resumes = self._counter("failovers", "Sequences resumed after their target replica was lost.")
        self._drafts = self._counter("spec_decode_num_drafts", "Drafts verified.", "drafter")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Draft tokens verified.", "drafter")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.", "drafter")
        self._accepted_at = self._counter(
            "spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted, by position from 0.", "position"
        )
        self._first_token = self._histogram("time_to_first_token_seconds", "From a request to its first token.")
        self._per_token = self._histogram("time_per_output_token_seconds", "A request's mean, after its first token.")
        self._duration = self._histogram("request_duration_seconds", "From a request to its end.")
        self._link = self._histogram("link_seconds", "Time on the link, in rounds drafted by the draft model.")
        self._depth = self._histogram("depth", "Draft tokens verified for one sequence in one round.", DEPTHS)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"{PREFIX}:{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
        return Histogram(f"{PREFIX}:{name}", meaning, buckets=buckets, registry=self._registry)

    def record_request(self, request: FinishedRequest) -> None:
        self._requests.labels(request.outcome).inc()
        if request.time_to_first_token_s is None:
            return  # a quick refusal must not make the service look fast
        self._prompt_tokens.inc(request.usage.prompt_tokens)
        self._cached_tokens.inc(request.usage.cached_tokens)
        self._output_tokens.inc(request.usage.completion_tokens)
        self._first_token.observe(request.time_to_first_token_s)
        self._duration.observe(request.total_s)
        if request.time_per_token_s is not None:
            self._per_token.observe(request.time_per_token_s)

    def record_round(self, record: RoundRecord) -> None:
        self._depth.observe(record.num_drafted)
        if record.drafter is None or record.num_drafted == 0:
            return
        if record.drafter == "model":
            self._link.observe(record.link_s)
        self._drafts.labels(record.drafter).inc()
        self._drafted.labels(record.drafter).inc(record.num_drafted)
        self._accepted.labels(record.drafter).inc(record.num_accepted)
        for position in range(min(record.num_accepted, MAX_POSITION)):
            self._accepted_at.labels(position).inc()

    def record_refusals(self, count: int) -> None:
        self._requests.labels("overloaded").inc(count)

    def record_resume(self) -> None:
        self._resumes.inc()

    def render(self, status: Mapping[str, Any] | None) -> bytes:
        """`status` is the body of GET /v1/speculation, or None while the coordinator is down."""
        self._status = status
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        self.totals.refresh()
        yield from self.totals.collect()
        yield _gauge("coordinator_up", "Whether the coordinator answered.", (), [(self._status is not None,)])
        if self._status is not None:
            yield from _replica_gauges(self._status["replicas"])
            yield from _pair_gauges(self._status["pairs"])


def _replica_gauges(replicas: list[dict[str, Any]]) -> Iterator[Metric]:
    counts = [(role, sum(replica["role"] == role for replica in replicas)) for role in ("target", "draft")]
    yield _gauge("replicas", "Replicas that have loaded their model.", ("role",), counts)
    for name, meaning, read in (
        ("num_sequences_running", "Sequences being decoded or drafted.", lambda r: r["num_sequences"]),
        ("num_sequences_waiting", "Sequences in the queue.", lambda r: r["num_queued"]),
        ("kv_cache_usage_ratio", "The KV budget held by open sequences.", lambda r: _share(r, "num_live_pages")),
        ("kv_cache_prefix_ratio", "The KV budget held by the prefix cache.", lambda r: _share(r, "num_cached_pages")),
    ):
        yield _gauge(name, meaning, ("role", "replica"), [(r["role"], r["id"], read(r)) for r in replicas])
    streaming = [(r["id"], r["experts"]) for r in replicas if r.get("experts")]
    for name, meaning, key in (
        ("expert_hits", "Experts that a forward found in memory.", "num_hits"),
        ("expert_misses", "Experts that a forward had to read.", "num_misses"),
        ("expert_read_bytes", "Bytes of experts read from the checkpoint.", "bytes_read"),
    ):
        counter = CounterMetricFamily(f"{PREFIX}:{name}", meaning, labels=("replica",))
        for replica_id, usage in streaming:
            counter.add_metric([replica_id], usage[key])
        yield counter
    rates = [(name, each["num_hits"] / max(1, each["num_hits"] + each["num_misses"])) for name, each in streaming]
    yield _gauge(
        "expert_hit_ratio", "Of the experts needed since the start, those found in memory.", ("replica",), rates
    )


def _share(replica: Mapping[str, Any], pages: str) -> float:
    return float(replica["kv"][pages] / max(1, replica["kv"]["num_pages"]))


def _pair_gauges(pairs: list[dict[str, Any]]) -> Iterator[Metric]:
    depths = [(pair["target_id"], pair["depth"]) for pair in pairs]
    links = [(pair["target_id"], pair["link_ms"] / 1000) for pair in pairs if pair["link_ms"] is not None]
    costs = [(p["target_id"], cost["width"], cost["verify_ms"] / 1000) for p in pairs for cost in p["cost_by_width"]]
    yield _gauge("policy_depth", "The depth that the policy gives a typical sequence.", ("replica",), depths)
    yield _gauge("policy_link_seconds", "The link's round trip, as the coordinator has it.", ("replica",), links)
    for name, meaning, read in (
        ("policy_max_depth", "The deepest draft at the present batch size.", lambda p: p["policy"]["depth"]),
        ("policy_ahead_tokens", "How far the draft may run ahead; 0 when they take turns.", _ahead_tokens),
        ("policy_draft_share", "The target's share of its draft.", lambda p: p["policy"]["share"]),
        ("ahead_hit_ratio", "Rounds whose guesses ran ahead and were ready.", lambda p: p["hit_rate"]),
    ):
        yield _gauge(name, meaning, ("replica",), [(p["target_id"], read(p)) for p in pairs if read(p) is not None])
    yield _gauge("verify_seconds", "The fitted time of one target forward.", ("replica", "width"), costs)


def _ahead_tokens(pair: Mapping[str, Any]) -> int:
    return int((pair["policy"]["ahead"] or {}).get("num_tokens", 0))


def _gauge(name: str, meaning: str, labels: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Each row holds the labels' values, then the gauge's."""
    gauge = GaugeMetricFamily(f"{PREFIX}:{name}", meaning, labels=labels)
    for *values, value in rows:
        gauge.add_metric([str(label) for label in values], float(value))
    return gauge
