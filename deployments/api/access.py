"""Who may call."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import unquote

from deployments.api.errors import WrongKey, WrongPeer


@dataclass(frozen=True, slots=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    loopback_only: bool = False

    def check_key(self, authorization: str) -> None:
        if not self.api_key:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self.api_key.encode()):
            raise WrongKey("the API key is missing or wrong; send it as 'Authorization: Bearer KEY'")

    def check_peer(self, peer: str) -> None:
        """For gRPC, whose proxy listens on every interface whatever the host. `peer` is like `ipv6:%5B::1%5D:4711`."""
        if self.loopback_only and not _is_loopback(peer):
            raise WrongPeer("this service takes calls only from its own machine; --host opens it to others")


def _is_loopback(peer: str) -> bool:
    host = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
