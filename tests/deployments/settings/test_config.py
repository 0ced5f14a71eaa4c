import re
from pathlib import Path

import pytest
import yaml

from deployments.settings.config import DEFAULT_TARGET, ServiceConfig, change_speculation, load_config, parse_config
from specdec_core.errors import ConfigError, InvalidRequest
from specdec_core.settings import ModelSettings, SpeculationSettings

ROOT = Path(__file__).parents[3]
SAMPLE = "# café\ntarget:\n  model: models/größer\n  kv_dtype: int8\nspeculation:\n  drafters: [ngram]\nhttp_port: 81\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, overrides=None):
        Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config("c.yaml", overrides)

    return load


def test_a_file_sets_its_keys_and_leaves_the_rest(load):
    config = load(SAMPLE)
    assert config.target.settings() == ModelSettings(model="models/größer", kv_dtype="int8")
    assert config.speculation == SpeculationSettings(drafters=("ngram",))
    assert (config.http_port, config.grpc_port, config.draft.model) == (81, 9000, "auto")


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "target:\ndraft:\n  resources:\nspeculation:\n"])
def test_an_empty_file_or_section_means_the_defaults(load, text):
    assert load(text) == ServiceConfig()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, mark, line_end):
    def saved(text):
        return (mark + text.replace("\n", line_end)).encode(encoding)

    assert load(saved(SAMPLE)) == load(SAMPLE)
    with pytest.raises(ConfigError, match=r"^c\.yaml:8: hots: "):
        load(saved(SAMPLE + "hots: x\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target:\n  modle: x\n", "c.yaml:2: target.modle: unknown key; did you mean model?"),
        ("http-port: 1\n", "c.yaml:1: http-port: unknown key; did you mean http_port?"),
        ("max_depth: 3\n", "c.yaml:1: max_depth: unknown key; did you mean speculation.max_depth?"),
        ("batch:\n  zzz:\n", "c.yaml:2: batch.zzz: unknown key; the keys here are max_sequences, max_queued"),
        ("draft:\n  resources:\n    num_gpu: 1\n", "c.yaml:3: draft.resources.num_gpu: unknown key; did you mean"),
        ("speculation:\n  policy: fixd\n", "or 'ladder', not 'fixd'; did you mean fixed?"),
        ("speculation:\n  drafters:\n  - ngram\n  - mpt\n", "c.yaml:4: speculation.drafters[1]: should be 'model'"),
        ("speculation:\n  drafters: ngram\n", "c.yaml:2: speculation.drafters: should be a list"),
        ("speculation:\n  min_depth: 3\n  max_depth: 2\n", "c.yaml:3: speculation.max_depth: should be at least min"),
        ("batch:\n\n  max_sequences: 0\n", "c.yaml:3: batch.max_sequences: should be at least 1, not '0'"),
        ("target:\n  kv_budget_mb: nan\n", "c.yaml:2: target.kv_budget_mb: should be a finite number"),
        ("target:\n  num_threads: true\n", "c.yaml:2: target.num_threads: should be a valid integer, not 'true'"),
        ("target:\n  resources: {num_gpus: 2}\n", "c.yaml:2: target.resources.num_gpus: "),
        ("gateway:\n  autoscaling:\n    min_replicas: 0\n", "c.yaml:3: gateway.autoscaling.min_replicas: only the"),
        ("speculation:\n  ahead: of\n", "c.yaml:2: speculation.ahead: should be 'auto', 'on' or 'off', not 'of'; did"),
        ("allow_origin:\n- http://a\n- a.com\n", "c.yaml:3: allow_origin[1]: should be * or SCHEME://HOST[:PORT]"),
        ("allow_origin: http://a/page\n", "c.yaml:1: allow_origin[0]: should be * or"),
        ("served_model_name: [a, ' ']\n", "c.yaml:1: served_model_name[1]: should be a name"),
        ("otlp_endpoint: localhost:4318\n", "c.yaml:1: otlp_endpoint: should be a URL"),
        ("draft:\n  autoscaling:\n    min_replicas: 2\n", "c.yaml:2: draft.autoscaling.max_replicas: should be"),
        ("draft:\n  address: somewhere\n", "c.yaml:2: draft.address: should be HOST:PORT"),
        ("draft: none\n", "c.yaml:1: draft: should be a section of `key: value` lines, not 'none'"),
        ("link:\n  cert_file: a\n", "c.yaml:2: link.cert_file: cert_file and key_file are needed together"),
        ("http_port: 70000\n", "c.yaml:1: http_port: should be at most 65535, not '70000'"),
        ("http_port: 1\ngrpc_port: 1\n", "c.yaml:2: grpc_port: HTTP and gRPC cannot share port 1"),
        ("version: 2\n", "c.yaml:1: version: this release of specdec reads version 1, not 2"),
        ("target:\n  model: a\n  model: b\n", "c.yaml:3: target.model: already set on line 2"),
        ("target:\n\tmodel: a\n", "c.yaml:2: YAML does not allow a tab here"),
        ("host: a\n---\nhost: b\n", "c.yaml:2: not valid YAML: expected a single document"),
        ("host: a\nstate_dir: \x07\n", "c.yaml:2: a control character"),
        ("target:\n  model:\u00a0a\n", "c.yaml:2: a non-breaking space"),
        ("- a\n", "c.yaml: should be a section"),
        ("a: &a [*a]\n", "nested too deeply"),
        ("host: a\n# café\n".encode("cp1252"), "c.yaml:2: not valid UTF-8; save it as UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_place(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(text)


def test_all_faults_are_reported_at_once(load):
    with pytest.raises(ConfigError) as caught:
        load("hots: a\nhttp_port: x\n")
    assert len(str(caught.value).splitlines()) == 2


def test_aliases_cannot_expand_without_bound(load):
    lines = ["a0: &a0 [x, x]", *(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]" for i in range(1, 60))]
    with pytest.raises(ConfigError, match="more than 10000 values"):
        load("\n".join(lines))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


def test_the_schema_decides_what_type_a_value_has(load):
    config = load("target:\n  revision: 0123\n  kv_budget_mb: 1e3\n  prefix_cache: no\napi_key: 1e5\n")
    assert (config.target.revision, config.target.kv_budget_mb, config.target.prefix_cache) == ("0123", 1000, False)
    assert config.api_key == ("1e5",)


def test_a_merged_key_may_be_overridden(load):
    config = load("target: &both\n  model: a\n  dtype: float32\ndraft:\n  <<: *both\n  model: b\n")
    assert (config.target.model, config.draft.model, config.draft.dtype) == ("a", "b", "float32")


def test_flags_override_the_file_and_absent_flags_do_not(load):
    config = load(SAMPLE, {"target.model": "other", "http_port": None, "grpc_port": 0})
    assert (config.target.model, config.target.kv_dtype, config.http_port, config.grpc_port) == ("other", "int8", 81, 0)
    assert load_config(None, {"target.model": None}).target.model == DEFAULT_TARGET


def test_a_bad_flag_is_not_blamed_on_the_file(load):
    with pytest.raises(ConfigError, match=r"^draft\.address: should be HOST:PORT"):
        load("draft:\n  address: a:1\n", {"draft.address": "a"})
    with pytest.raises(ConfigError, match=r"^allow_origin\[0\]: should be"):
        load("allow_origin: http://a\n", {"allow_origin": ["a"]})


@pytest.mark.parametrize("name", ["api_key", "admin_key", "metrics_key"])
def test_a_key_comes_from_the_environment_and_is_never_shown(monkeypatch, name):
    monkeypatch.setenv(f"SPECDEC_{name.upper()}", "s3cret\n")
    assert getattr(load_config(), name) == getattr(load_config().api, name) in ("s3cret", ("s3cret",))
    assert "s3cret" not in repr((load_config(), load_config().api))
    for bad in ([["s3cret"]], {"a": "s3cret"}, "s3cret key", "s3creté", " "):
        with pytest.raises(ConfigError, match=f"^args: {name}.*: should be") as caught:
            parse_config({name: bad})
        assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(("word", "ahead"), [("on", "on"), ("off", "off"), ("true", "on"), ("No", "off"), ("ON", "on")])
def test_ahead_means_the_same_whoever_reads_the_yaml(load, word, ahead):
    text = f"speculation:\n  ahead: {word}\n"
    as_serve_reads = yaml.safe_load(text)
    assert load(text).speculation.ahead == parse_config(as_serve_reads).speculation.ahead == ahead
    assert change_speculation(SpeculationSettings(), as_serve_reads["speculation"]).ahead == ahead


def test_origins_are_written_as_a_browser_sends_them(load):
    config = load("allow_origin: ['HTTPS://App.example.com:443/', 'http://[::1]:3000', '*']\nserved_model_name: a\n")
    assert config.api.allow_origin == ("https://app.example.com", "http://[::1]:3000", "*")
    assert config.api.served_model_name == ("a",)


def test_a_config_survives_the_trip_through_serves_args():
    config = load_config(ROOT / "deployments/configs/specdec.yaml")
    assert parse_config(config.model_dump(mode="json")) == config != ServiceConfig()


def test_a_live_change_keeps_the_other_settings():
    current = SpeculationSettings(policy="fixed", max_depth=6)
    changed = change_speculation(current, {"fixed_depth": 2, "drafters": ["ngram"], "max_depth": None})
    assert changed == SpeculationSettings(policy="fixed", fixed_depth=2, drafters=("ngram",))


@pytest.mark.parametrize(
    "change",
    [
        {"fixed_depth": -1},
        {"fixed_depth": 10**9},
        {"fixed_depth": True},
        {"fixed_depth": "3"},
        {"max_depth": 1},
        {"polcy": "auto"},
        {"policy": None},
        {"added_link_delay_ms": float("nan")},
    ],
)
def test_a_bad_live_change_names_its_field(change):
    with pytest.raises(InvalidRequest) as caught:
        change_speculation(SpeculationSettings(min_depth=2), change)
    assert [caught.value.field] == list(change)


def test_the_manual_lists_every_key():
    def keys(section):
        for name, value in section.items():
            yield name
            yield from keys(value) if isinstance(value, dict) else ()

    manual = (ROOT / "docs/configuration.md").read_text()
    names = keys(ServiceConfig().model_dump())
    assert [name for name in names if not re.search(rf"[`.]{name}[`.]", manual)] == []
