"""Runs the service from this process, on the runtime that its config names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from deployments import embedded
from deployments.local import ray_environment
from deployments.local.service import RunningService
from deployments.settings.config import ServiceConfig
from deployments.settings.preflight import NoProgress, Progress, check_machine, check_models, listen, reserve_http_port
from specdec_core.control import store
from specdec_core.errors import ConfigError


@contextmanager
def run_service(
    config: ServiceConfig, *, ray_address: str | None = None, progress: Progress | None = None
) -> Iterator[RunningService]:
    """Yield the service once it is ready. However the block ends, nothing that this started is left."""
    progress = progress or NoProgress()
    if config.runtime == "embedded" and ray_address:
        raise ConfigError("runtime: embedded starts no Ray and joins none; leave out --ray-address")
    config = check_machine(config)
    if ray_address is None:
        store.load(store.path_in(config.state_dir), progress.note)  # the coordinator's own warning reaches only a log
    with ExitStack() as stack:
        reserved_port = stack.enter_context(reserve_http_port(config))
        config = check_models(config, progress, download=ray_address is None)
        listen(config.host, config.grpc_port, "--grpc-port").close()  # still free, after any download
        if config.runtime == "embedded":
            reserved_port.close()
            running = stack.enter_context(embedded.EmbeddedService(config, progress))
            yield RunningService(config, "127.0.0.1", str(running.log_dir), running.replicas)
        else:
            progress.step(f"Connecting to Ray at {ray_address}" if ray_address else "Starting Ray")
            ray_environment.prepare(starts_ray=ray_address is None)
            from deployments.local.on_ray import run_on_ray

            yield stack.enter_context(run_on_ray(config, ray_address, progress, reserved_port.close))
