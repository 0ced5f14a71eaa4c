"""A service that this process has started, on either runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deployments.settings.config import ServiceConfig, host_and_port


@dataclass(frozen=True)
class RunningService:
    config: ServiceConfig  # with the ports and the draft that were chosen
    node_ip: str
    log_dir: str
    # The replicas' entries of the status, with nothing hidden. It raises if the service has failed for good.
    replicas: Callable[[], list[dict[str, Any]]]

    @property
    def host(self) -> str:
        return self.node_ip if self.config.host in ("0.0.0.0", "::") else self.config.host

    @property
    def http_url(self) -> str:
        return f"http://{host_and_port(self.host, self.config.http_port)}"

    @property
    def grpc_address(self) -> str:
        return host_and_port(self.host, self.config.grpc_port)
