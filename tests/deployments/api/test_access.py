"""Who may call: keys, peers, host names and web pages."""

import re

import grpc
import pytest

from deployments.api.common.access import Access, grpc_peer_host
from deployments.api.common.calls import current_call
from deployments.api.common.errors import Forbidden, WrongKey, WrongPeer
from deployments.settings.api import ApiSettings
from deployments.settings.config import parse_config
from specdec_core.errors import ConfigError
from specdec_core.proto import inference_pb2 as pb
from specdec_core.proto.inference_pb2_grpc import InferenceStub
from tests.deployments.api.harness import ScriptedBackend, serving_backend
from tests.deployments.service.scripted import calling

KEYS = {"api_key": "use", "admin_key": "admin", "metrics_key": "metrics"}
HERE, FAR = "127.0.0.1", "192.0.2.1"  # only ever named as a peer, never called
ORIGIN = "http://localhost:3000"
PUBLIC_PATHS = ("/health", "/", "/static/index.html", "/docs", "/openapi.json")


def allowed_needs(headers=None, peer=HERE, **settings):
    access, needs = Access(ApiSettings(**settings)), []
    for need in ("use", "metrics", "admin"):
        try:
            access.authorize(headers or {}, peer, need)
        except (WrongKey, Forbidden):
            continue
        needs.append(need)
    return " ".join(needs)


@pytest.fixture(scope="module")
def guarded(tiny_target):
    with serving_backend(tiny_target, ScriptedBackend(), allow_origin=(ORIGIN,), **KEYS) as served:
        yield served


@pytest.mark.parametrize("variable", [None, "", " ", ","])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "llm.example.com"])
def test_a_host_that_others_can_reach_needs_a_key_or_no_auth(monkeypatch, host, variable):
    if variable is not None:
        monkeypatch.setenv("SPECDEC_API_KEY", variable)
    with pytest.raises(ConfigError, match=r"SPECDEC_API_KEY.*--no-auth"):
        parse_config({"host": host, "admin_key": "admin"})
    assert parse_config({"host": host, "no_auth": True}).api.no_auth
    assert parse_config({"host": host, "api_key": "one"}).api.api_key == ("one",)


async def test_the_variable_holds_several_keys_and_each_is_a_caller(monkeypatch):
    monkeypatch.setenv("SPECDEC_API_KEY", "one, other\n")

    def caller(key, peer=FAR, **settings):
        with calling():
            Access(ApiSettings(**settings)).authorize({"x-api-key": key}, peer, "use")
            return current_call().caller

    ids = [caller(key) for key in ("one", "other", "one")]
    assert ids[0] == ids[2] != ids[1]
    assert all(re.fullmatch("[0-9a-f]{64}", each) for each in ids)
    assert caller("one", HERE, api_key=()) == ""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"none": "use metrics admin"}),
        ({"api_key": "use"}, {"none": "", "use": "use metrics"}),
        ({"api_key": ["use", "more"]}, {"none": "", "use": "use", "more": "use"}),
        ({"admin_key": "admin"}, {"none": "use metrics", "admin": "use metrics admin"}),
        ({"metrics_key": "metrics"}, {"none": "use", "metrics": "use metrics"}),
        ({"api_key": "both", "admin_key": "both"}, {"both": "use metrics admin"}),
        (KEYS, {"none": "", "use": "use", "metrics": "metrics", "admin": "use metrics admin"}),
    ],
)
@pytest.mark.parametrize("form", [("authorization", "bearer {}"), ("x-api-key", " {}")], ids=lambda form: form[0])
def test_what_each_key_opens(settings, expected, form):
    for key, needs in expected.items():
        headers = {"authorization": "Bearer unused", "x-api-key": "unused"} | {form[0]: form[1].format(key)}
        assert allowed_needs(headers, **settings) == needs


@pytest.mark.parametrize(
    ("headers", "peer", "settings", "needs"),
    [
        ({}, FAR, {}, ""),
        ({}, "", {}, ""),
        ({}, "::1", {}, "use metrics admin"),
        ({}, FAR, {"admin_key": "admin"}, ""),
        ({"x-api-key": "admin"}, FAR, {"admin_key": "admin"}, "use metrics admin"),
        ({"x-api-key": "use", "host": "any.example"}, FAR, {"api_key": "use"}, "use metrics"),
        ({"x-forwarded-for": HERE}, HERE, {}, ""),
        ({"host": "192.0.2.2:8000"}, FAR, {"no_auth": True}, "use metrics"),
        ({"x-forwarded-for": FAR}, HERE, {"no_auth": True}, "use metrics"),
        ({"host": "rebind.example"}, FAR, {"no_auth": True}, ""),
        ({"host": "rebind.example"}, FAR, {"no_auth": True, "allow_host": "*"}, "use metrics"),
        ({"host": "LLM.example.:80"}, HERE, {"allow_host": "llm.example:8000"}, "use metrics"),
        ({"host": "llm.example"}, FAR, {"allow_host": "llm.example"}, ""),
        ({"host": "[::1]:8000"}, HERE, {}, "use metrics admin"),
        ({"host": "localhost.rebind.example"}, HERE, {}, ""),
        ({"host": "127.0.0.1.rebind.example"}, HERE, {}, ""),
        ({"host": "0.0.0.0:8000"}, HERE, {}, ""),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, HERE, {}, "use metrics admin"),
        ({"host": "localhost:8000", "origin": ORIGIN}, HERE, {}, ""),
        ({"host": "localhost:8000", "origin": "null"}, HERE, {}, ""),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, HERE, {}, ""),
        ({"origin": "vscode-webview://editor"}, HERE, {}, "use metrics admin"),
        ({"origin": ORIGIN}, HERE, {"allow_origin": ORIGIN}, "use metrics admin"),
        ({"origin": ORIGIN}, HERE, {"allow_origin": "*"}, "use metrics"),
    ],
)
def test_who_is_served_with_no_api_key(headers, peer, settings, needs):
    assert allowed_needs(headers, peer, **settings) == needs


@pytest.mark.parametrize("peer", ["ipv4:192.0.2.1:1", "ipv6:%5B2001:db8::1%5D:1", "ipv6:[::ffff:192.0.2.1]:1", ""])
def test_a_loopback_service_refuses_other_grpc_peers_even_with_a_key(peer):
    Access(ApiSettings(host="0.0.0.0", api_key="use")).check_grpc_peer(grpc_peer_host(peer))
    with pytest.raises(WrongPeer):
        Access(ApiSettings(api_key="use")).check_grpc_peer(grpc_peer_host(peer))


@pytest.mark.parametrize("peer", ["ipv4:127.0.0.1:1", "ipv6:%5B::1%5D:1", "ipv6:[::ffff:127.0.0.1]:1"])
def test_a_loopback_service_takes_its_own_machine(peer):
    Access(ApiSettings()).check_grpc_peer(grpc_peer_host(peer))


@pytest.mark.parametrize(
    ("headers", "hint"), [({"Host": "rebind.example:8000"}, "--allow-host"), ({"Origin": ORIGIN}, "--allow-origin")]
)
def test_a_web_page_reaches_no_route_of_a_service_with_no_key(scripted, headers, hint):
    paths = scripted.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]] + [("get", path) for path in PUBLIC_PATHS]
    for method, path in routes:
        response = scripted.http.request(method, path, headers=headers, json={"prompt": "x"})
        assert (response.status_code, hint in response.text) == (403, True), path
    assert not scripted.backend.requests
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert scripted.http.get("/", headers=link).status_code == 200


def test_the_key_guards_all_but_health_and_the_pages(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    assert ("post", "/v1/speculation") in routes
    for method, path in routes:
        assert paths[path][method]["security"]
        for header in (b"Bearer", b"Bearer wrong", b"Basic admin", b"Bearer \xe9"):
            assert guarded.http.request(method, path, headers={"Authorization": header}).status_code == 401
    assert {guarded.http.get(path).status_code for path in PUBLIC_PATHS} == {200}


@pytest.mark.parametrize(("key", "statuses"), [("use", (403, 403)), ("metrics", (403, 200)), ("admin", (200, 200))])
def test_settings_and_metrics_are_behind_their_keys(guarded, key, statuses):
    headers = {"x-api-key": key}
    changed = guarded.http.post("/v1/speculation", json={"max_depth": 3}, headers=headers)
    assert (changed.status_code, guarded.http.get("/metrics", headers=headers).status_code) == statuses
    with grpc.insecure_channel(guarded.grpc_address) as channel:
        call = InferenceStub(channel).UpdateSpeculation.future(
            pb.UpdateSpeculationRequest(), metadata=[*headers.items()]
        )
        assert call.code().name == ("OK" if key == "admin" else "PERMISSION_DENIED")


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_that_takes_the_key_loads_nothing_from_elsewhere(guarded, path):
    page = guarded.http.get(path)
    sources = re.findall(r'<(?:script|link)[^>]* (?:src|href)="(?!data:)([^"]+)"', page.text)
    assert sources and not any("//" in source for source in sources)
    assert {guarded.http.get(source).status_code for source in sources} == {200}
    assert page.headers["content-security-policy"].startswith("default-src 'self'")


def preflight(served, origin):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}
    return served.http.options("/v1/chat/completions", headers={"Origin": origin} | asks)


def test_a_listed_origin_may_call_and_read_refusals_and_no_other_may(guarded):
    def post(origin, key):
        body = {"prompt": "x", "stream": True}
        return guarded.http.post("/v1/completions", json=body, headers={"Origin": origin, "x-api-key": key})

    allowed = preflight(guarded, ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "x-stainless-os" in allowed.headers["access-control-allow-headers"]
    for response in (post(ORIGIN, "use"), post(ORIGIN, "")):
        assert response.headers["access-control-allow-origin"] == ORIGIN
        assert "retry-after" in response.headers["access-control-expose-headers"]
    for response in (preflight(guarded, "http://localhost:3001"), post("http://localhost:3001", "use")):
        assert "access-control-allow-origin" not in response.headers
