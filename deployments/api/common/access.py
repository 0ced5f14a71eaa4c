"""Who may call."""

import hmac
import ipaddress
from collections.abc import Mapping
from typing import Literal
from urllib.parse import unquote

from deployments.api.common.errors import Forbidden, WrongKey, WrongPeer
from deployments.settings.api import ApiSettings

Need = Literal["use", "admin", "metrics"]

_HTTP_NEEDS: dict[tuple[str, str], Need] = {("POST", "/v1/speculation"): "admin", ("GET", "/metrics"): "metrics"}


def http_need(method: str, route: str) -> Need:
    return _HTTP_NEEDS.get((method, route), "use")


class Access:
    """The admin key opens everything. A need that has no key of its own takes the API key, or none if that is unset."""

    def __init__(self, settings: ApiSettings) -> None:
        self._settings = settings
        self._keys = {"use": settings.api_key, "admin": settings.admin_key, "metrics": settings.metrics_key}

    def check(self, headers: Mapping[str, str], need: Need = "use") -> None:
        need = need if self._keys[need] else "use"
        if not self._keys[need]:
            return
        held = self._keys_held(headers)
        if need in held or "admin" in held:
            return
        name = "API" if need == "use" else need
        if held:
            raise Forbidden(f"this needs the {name} key, and the key that was sent is another")
        raise WrongKey(f"the {name} key is missing or wrong; send it as 'Authorization: Bearer KEY'")

    def _keys_held(self, headers: Mapping[str, str]) -> set[str]:
        """Some clients fill both headers, one of them with a placeholder."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return {
            need
            for need, key in self._keys.items()
            if key and any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in sent)
        }

    def check_peer(self, peer: str) -> None:
        """For gRPC, whose proxy listens on every interface whatever the host. `peer` is like `ipv6:%5B::1%5D:4711`."""
        if self._settings.is_loopback and not _is_loopback(peer):
            raise WrongPeer("this service takes calls only from its own machine; --host opens it to others")


def _is_loopback(peer: str) -> bool:
    host = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
