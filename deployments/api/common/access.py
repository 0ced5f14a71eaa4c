"""Decides who a caller is, and whether it may make this call."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from typing import Literal
from urllib.parse import unquote

from deployments.api.common.calls import current_call
from deployments.api.common.errors import Forbidden, WrongKey, WrongPeer
from deployments.settings.api import ApiSettings, is_loopback

Permission = Literal["use", "admin", "metrics"]

_HTTP_PERMISSIONS: dict[str, Permission] = {"POST /v1/speculation": "admin", "GET /metrics": "metrics"}
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")  # a proxy on this machine speaks for another peer


def http_permission(method: str, route: str) -> Permission:
    return _HTTP_PERMISSIONS.get(f"{method} {route}", "use")


def grpc_peer_host(peer: str) -> str:
    """The address in a peer as gRPC names it, such as `ipv6:%5B::1%5D:4711`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


class Access:
    """Applies the rules of docs/security.md. `peer` is always the address that the call came from."""

    def __init__(self, settings: ApiSettings) -> None:
        self._settings = settings
        self._roles: dict[str, set[Permission]] = {}  # by key
        for key in settings.api_key:
            # The metrics count every caller's tokens, so one caller among several may not read them.
            is_alone = len(settings.api_key) == 1 and not settings.metrics_key
            self._roles[key] = {"use", "metrics"} if is_alone else {"use"}
        if settings.metrics_key:
            self._roles.setdefault(settings.metrics_key, set()).add("metrics")
        if settings.admin_key:
            self._roles[settings.admin_key] = {"use", "admin", "metrics"}

    def authorize(self, headers: Mapping[str, str], peer: str, need: Permission | None) -> None:
        """Note on the current call who makes it, or raise the refusal. With no `need`, no key is asked for."""
        call = current_call()
        sent = self._valid_keys_sent(headers)
        for key in sent:
            if need is None or need in self._roles[key]:
                call.caller, call.is_operator = hashlib.sha256(key.encode()).hexdigest(), "admin" in self._roles[key]
                return
        settings = self._settings
        if not settings.api_key:
            self._check_keyless(headers, peer)
        is_operator = not self._roles and self._is_local(headers, peer)
        is_open = {
            None: True,
            "use": not settings.api_key,
            "metrics": not (settings.api_key or settings.metrics_key),
            "admin": is_operator,
        }
        if not is_open[need]:
            raise self._refusal(need, has_other_key=bool(sent))
        call.caller, call.is_operator = "", is_operator

    def check_grpc_peer(self, peer: str) -> None:
        """Refuse other machines if `host` is loopback, since a Serve config may bind more addresses than that."""
        if self._settings.is_loopback and not is_loopback(peer):
            raise WrongPeer("this service takes calls only from its own machine; --host opens it to others")

    def _valid_keys_sent(self, headers: Mapping[str, str]) -> list[str]:
        """Those of the service's keys that are in the headers. Some clients fill both, one with a placeholder."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return [key for each in sent for key in self._roles if hmac.compare_digest(each.strip().encode(), key.encode())]

    def _check_keyless(self, headers: Mapping[str, str], peer: str) -> None:
        """With no key to ask for, keep out other machines, and web pages that run on this one."""
        settings = self._settings
        if not (settings.no_auth or _is_direct_loopback(headers, peer)):
            raise WrongPeer(
                "this service has no API key, so it takes calls only from its own machine. "
                "Start it with SPECDEC_API_KEY, or with --no-auth if something else guards it"
            )
        if not self._knows_host(name := _host_name(headers)):
            raise Forbidden(f"this service has no API key, and is not called {name[:100]!r}; --allow-host adds a name")
        if _is_cross_site(headers) and not {"*", headers.get("origin")} & set(settings.allow_origin):
            raise Forbidden("this service has no API key, so no other site's page may call it; --allow-origin adds one")

    def _knows_host(self, name: str) -> bool:
        """Whether to serve this `Host`. A name's owner can point it here, so that their page shares our origin."""
        settings = self._settings
        if is_loopback(name) or {"*", name} & set(settings.allow_host):
            return True
        return settings.no_auth and (_is_address(name) or name == settings.host.lower())

    def _is_local(self, headers: Mapping[str, str], peer: str) -> bool:
        """Whether this is a program on this machine, the service's own page, or a page that was allowed by name."""
        is_own_page = not _is_cross_site(headers) or headers.get("origin") in set(self._settings.allow_origin) - {"*"}
        return _is_direct_loopback(headers, peer) and is_loopback(_host_name(headers)) and is_own_page

    def _refusal(self, need: Permission | None, *, has_other_key: bool) -> Exception:
        settings = self._settings
        if need == "admin" and not settings.admin_key and (has_other_key or not settings.api_key):
            return Forbidden("this needs the admin key, and the service has none; start it with SPECDEC_ADMIN_KEY")
        if need == "metrics" and not settings.metrics_key and has_other_key:
            return Forbidden("with several API keys this needs a key of its own; start with SPECDEC_METRICS_KEY")
        name = need if getattr(settings, f"{need}_key", None) else "API"
        if has_other_key:
            return Forbidden(f"this needs the {name} key, and the key that was sent is another")
        return WrongKey(f"the {name} key is missing or wrong; send it as 'Authorization: Bearer KEY'")


def _is_direct_loopback(headers: Mapping[str, str], peer: str) -> bool:
    return is_loopback(peer) and not any(name in headers for name in _FORWARDING_HEADERS)


def _host_name(headers: Mapping[str, str]) -> str:
    """The name in `Host`, or else localhost: gRPC and HTTP/1.0 send none, and no browser speaks either."""
    return re.sub(r":\d*$", "", headers.get("host", "localhost").lower()).strip("[]").removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_cross_site(headers: Mapping[str, str]) -> bool:
    """Whether a web page of another origin sent this. Editors and extensions have origins with other schemes."""
    origin = headers.get("origin", "").lower()
    if not origin:  # as for an image or a script. Following a link is no call
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        return is_foreign and headers.get("sec-fetch-dest") != "document"
    if headers.get("sec-fetch-site") == "same-origin":  # a proxy in front may have rewritten `Host`
        return False
    scheme, _, authority = origin.partition("://")
    return scheme in ("http", "https", "null") and authority != headers.get("host", "").lower()
