import json
import re
from importlib.resources import files

from prometheus_client.parser import text_string_to_metric_families

from deployments.api.common.backend import FinishedRequest
from deployments.service.gateway.metrics import Metrics
from specdec_core.frontend.deltas import Usage
from specdec_core.request import RoundRecord

KV = {"num_pages": 8, "num_live_pages": 2, "num_cached_pages": 1}
POLICY = {"policy": {"depth": 3, "ahead": {"num_tokens": 12}, "share": 0.5}, "hit_rate": 0.75}
EXPERTS = {"num_hits": 3, "num_misses": 1, "bytes_read": 4096}
STATUS = {
    "replicas": [{"role": "target", "id": "t", "num_sequences": 3, "num_queued": 1, "kv": KV, "experts": EXPERTS}],
    "pairs": [
        {"target_id": "t", "depth": 2, "link_ms": 5.0, "cost_by_width": [{"width": 4, "verify_ms": 250.0}]} | POLICY
    ],
}


def scrape(status):
    metrics = Metrics()
    metrics.record_round(RoundRecord(drafter="model", num_drafted=4, num_accepted=2, link_s=0.005))
    metrics.record_round(RoundRecord())
    times = {"total_s": 1, "time_to_first_token_s": 0.4, "time_per_token_s": 0.2}
    metrics.record_request(FinishedRequest(outcome="ok", usage=Usage(5, completion_tokens=4), **times))
    metrics.totals.refresh()
    families = text_string_to_metric_families(metrics.render(status).decode())
    return [sample for family in families for sample in family.samples]


def test_the_figures_are_those_of_the_rounds_and_the_status():
    values = {(s.name.removeprefix("specdec:"), *s.labels.values()): s.value for s in scrape(STATUS)}
    expected = {
        ("spec_decode_num_drafts_total", "model"): 1,
        ("spec_decode_num_draft_tokens_total", "model"): 4,
        ("spec_decode_num_accepted_tokens_total", "model"): 2,
        ("spec_decode_num_accepted_tokens_per_pos_total", "1"): 1,
        ("depth_count",): 2,
        ("kv_cache_usage_ratio", "t", "target"): 0.25,
        ("verify_seconds", "t", "4"): 0.25,
        ("expert_hit_ratio", "t"): 0.75,
        ("expert_read_bytes_total", "t"): 4096,
    }
    assert {key: values[key] for key in expected} == expected


def test_the_counters_are_served_while_the_coordinator_is_down():
    values = {sample.name: sample.value for sample in scrape(None)}
    assert (values["specdec:coordinator_up"], values["specdec:generation_tokens_total"]) == (0, 4)


def test_the_dashboard_names_only_metrics_and_labels_that_exist():
    labels = {sample.name: set(sample.labels) for sample in scrape(STATUS)}
    dashboard = json.loads(files("deployments").joinpath("configs/grafana.json").read_text())
    for query in (query for panel in dashboard["panels"] for query in panel["targets"]):
        names = re.findall(r"specdec:\w+", query["expr"])
        assert names
        assert set(names) <= set(labels)
        used = re.findall(r"by \((\w+)\)", query["expr"]) + re.findall(r"{{(\w+)}}", query["legendFormat"])
        assert all(set(used) <= labels[name] for name in names[:1]), query


def test_every_gateway_gives_the_same_totals_and_they_outlive_the_gateway_that_counted():
    def totals(metrics):
        metrics.totals.refresh()
        families = text_string_to_metric_families(metrics.render(None).decode())
        values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
        return values["specdec:requests_total", "overloaded"], values["specdec:depth_bucket", "4.0"]

    first, second, third = Metrics("first"), Metrics("second"), Metrics("third")
    first.record_refusals(2)
    assert totals(first) == (2, 0)
    stale = dict(first.totals.by_gateway)
    for metrics in (first, second):
        metrics.record_refusals(3)
        metrics.record_round(RoundRecord(drafter="ngram", num_drafted=4))
        metrics.totals.refresh()
    second.totals.merge(first.totals.by_gateway)
    third.totals.merge(second.totals.by_gateway)
    third.totals.merge(stale)
    assert totals(second) == totals(third) == (8, 2)
