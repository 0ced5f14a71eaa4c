"""specdec serve"""

import time
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from deployments.cli import flags
from deployments.cli.terminal import ReplicaNotes, console, started_service
from specdec_core.choices import Runtime
from specdec_core.errors import ConfigError

if TYPE_CHECKING:
    from deployments.settings.config import ServiceConfig

WATCH_PERIOD_S = 5.0


def command(
    model: Annotated[str | None, Argument(help="The same as --target.", show_default=False)] = None,
    target: flags.Target = None,
    draft: flags.Draft = None,
    quantization: flags.TargetQuantization = None,
    tensor_parallel: flags.TensorParallel = None,
    context_length: flags.ContextLength = None,
    threads: flags.Threads = None,
    kv_dtype: flags.TargetKvDtype = None,
    chat_template: flags.ChatTemplate = None,
    draft_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Draft on a running `specdec draft` instead.")
    ] = None,
    host: Annotated[str | None, Option(help="The address to serve on.", show_default="127.0.0.1")] = None,
    no_auth: Annotated[
        bool | None,
        Option("--no-auth", help="Serve other machines without a key, because something else guards the service."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name by which callers with no key may address it. Repeatable.")
    ] = None,
    http_port: Annotated[int | None, Option(min=0, max=65535, help="0 picks one.", show_default="8000")] = None,
    grpc_port: Annotated[int | None, Option(min=0, max=65535, help="0 picks one.", show_default="9000")] = None,
    state_dir: Annotated[
        str | None,
        Option(metavar="DIR", help="Where measured costs and logs are kept.", show_default="~/.local/state/specdec"),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name that clients may ask for. Repeat it for several.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let pages from here call the API. Repeat it for several.")
    ] = None,
    sampling_defaults: Annotated[
        Literal["openai", "model"] | None,
        Option(help="Whose temperature, top_p and so on fill what a request leaves out.", show_default="model"),
    ] = None,
    otlp_endpoint: Annotated[
        str | None, Option(metavar="URL", help="Send a trace of each request to this OpenTelemetry collector.")
    ] = None,
    config: flags.ConfigFile = None,
    runtime: Annotated[Runtime | None, Option(help="Run on Ray Serve, or in this process.", show_default="ray")] = None,
    ray_address: Annotated[
        str | None, Option(metavar="ADDRESS", help="Deploy on this Ray cluster instead of starting one.")
    ] = None,
) -> None:
    """Serve a model over gRPC and the OpenAI HTTP API, until Ctrl-C."""
    if model is not None and target is not None:
        raise ConfigError("name the model once: as MODEL or with --target")
    settings = flags.config_from(locals() | {"target": target if model is None else model})
    from deployments.cli.connection import Connection

    _warn_if_open(settings)
    notes = ReplicaNotes()
    with started_service(settings, ray_address, notes) as service:
        with Connection(service.http_url, settings.client_key) as connection:
            console.print(f"Serving {connection.model_name()}. Ctrl-C stops it.", style="bold")
        console.print(f"  HTTP  {service.http_url}\n  gRPC  {service.grpc_address}\n  Logs  {service.log_dir}")
        while True:
            time.sleep(WATCH_PERIOD_S)
            notes.show_new(service.replicas())


def _warn_if_open(settings: "ServiceConfig") -> None:
    if settings.api_key:
        return
    if not settings.is_loopback:
        console.print(f"Warning: anyone who reaches {settings.host} can use the service, because of --no-auth.")
    if "*" in settings.allow_origin:
        console.print("Warning: any web page that you open can use the service. Set SPECDEC_API_KEY.")
