"""specdec draft"""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from deployments.cli.flags import MODEL_FORMS
from deployments.cli.terminal import TerminalProgress, console
from deployments.settings.threads import SPIN_COUNT
from specdec_core.choices import Quantization
from specdec_core.errors import ConfigError

if TYPE_CHECKING:
    from deployments.settings.config import ServiceConfig


def command(
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help=f"The draft: {MODEL_FORMS}.", show_default="draft.model in --config"),
    ] = None,
    quantization: Annotated[
        Quantization | None,
        Option(help="Quantise its weights at load. auto takes whatever is fastest.", show_default="auto"),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks one.")] = 9100,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for other machines.")] = "127.0.0.1",
    config: Annotated[Path | None, Option(metavar="FILE", help="Its `draft` and `link` sections apply.")] = None,
) -> None:
    """Draft for a service elsewhere, without Ray. Both ends read SPECDEC_LINK_TOKEN."""
    import asyncio

    from deployments.settings.config import load_config
    from deployments.settings.preflight import check_link_files, listen

    os.environ.setdefault("GOMP_SPINCOUNT", SPIN_COUNT)  # read once, when torch loads
    # A file that is shared with the service may name a public `host`, for an API that is not served here.
    flags = {"draft.model": model, "draft.quantization": quantization, "host": "127.0.0.1"}
    settings = load_config(config, flags)
    if settings.draft.model in ("auto", "none"):
        raise ConfigError("name the draft model with --model; `specdec check --target MODEL` suggests one")
    if not (token := os.environ.get("SPECDEC_LINK_TOKEN", "").strip()):
        raise ConfigError("set SPECDEC_LINK_TOKEN to a secret of your choice, here and for `specdec serve`")
    check_link_files(settings.link)
    listen(host, port, "--port").close()
    asyncio.run(_serve(settings, token, host, port))


async def _serve(settings: "ServiceConfig", token: str, host: str, port: int) -> None:
    import asyncio

    from deployments.settings.config import host_and_port

    with TerminalProgress() as progress:
        progress.step(f"Fetching {settings.draft.model}")
        from specdec_core.draft_server.server import DraftServer
        from specdec_core.link.transport import LinkTls
        from specdec_core.models.checkpoint import fetch

        fetch(settings.draft.settings())
        progress.step(f"Loading {settings.draft.model}")
        tls = LinkTls(**settings.link.model_dump()) if settings.link.cert_file else None
        server = DraftServer(settings.draft.settings(), token=token, host=host, port=port, tls=tls)
        await server.start()
        for note in server.info.notes:
            progress.note(note)
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    try:
        console.print(f"Drafting with {settings.draft.model} on {host_and_port(host, server.port)}. Ctrl-C stops it.")
        await stopping.wait()
    finally:
        await server.stop()
