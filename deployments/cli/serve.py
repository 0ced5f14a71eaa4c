"""specdec serve"""

import signal
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from deployments.cli.flags import Draft, Target, TargetQuantization, TensorParallel
from deployments.cli.terminal import console, started_service


def command(
    target: Target = None,
    draft: Draft = None,
    quantization: TargetQuantization = None,
    tensor_parallel: TensorParallel = None,
    draft_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Draft on a running `specdec draft` instead.")
    ] = None,
    host: Annotated[str | None, Option(help="The address to serve on.", show_default="127.0.0.1")] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Serve other machines without a key, because something else guards the service.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name by which callers with no key may address it. Repeatable.")
    ] = None,
    http_port: Annotated[int | None, Option(min=0, max=65535, help="0 picks one.", show_default="8000")] = None,
    grpc_port: Annotated[int | None, Option(min=0, max=65535, help="0 picks one.", show_default="9000")] = None,
    state_dir: Annotated[
        str | None, Option(metavar="DIR", help="Where measured costs are kept.", show_default="~/.local/state/specdec")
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
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in YAML. Flags override them.")] = None,
    ray_address: Annotated[
        str | None, Option(metavar="ADDRESS", help="Deploy on this Ray cluster instead of starting one.")
    ] = None,
) -> None:
    """Serve a model over gRPC and the OpenAI HTTP API, until Ctrl-C."""
    from deployments.settings.config import load_config

    flags = {
        "target.model": target,
        "target.quantization": quantization,
        "target.tensor_parallel": tensor_parallel,
        "draft.model": draft,
        "draft.address": draft_address,
        "host": host,
        "no_auth": no_auth or None,
        "allow_host": allow_host or None,
        "http_port": http_port,
        "grpc_port": grpc_port,
        "state_dir": state_dir,
        "served_model_name": served_model_name or None,
        "allow_origin": allow_origin or None,
        "sampling_defaults": sampling_defaults,
        "otlp_endpoint": otlp_endpoint,
    }
    settings = load_config(config, flags)
    if settings.no_auth and not settings.api_key and not settings.is_loopback:
        console.print(f"Warning: anyone who reaches {settings.host} can use the service, because of --no-auth.")
    if "*" in settings.allow_origin and not settings.api_key:
        console.print("Warning: any web page that you open can use the service. Set SPECDEC_API_KEY.")
    with started_service(settings, ray_address) as service:
        console.print(f"Serving {settings.target.model}. Ctrl-C stops it.", style="bold")
        console.print(f"  HTTP  {service.http_url}\n  gRPC  {service.grpc_address}\n  Logs  {service.log_dir}")
        while True:
            signal.pause()
