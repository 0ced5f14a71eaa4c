"""specdec profile"""

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from deployments.cli.flags import Draft, Target, TargetQuantization, TensorParallel, config_from
from deployments.cli.terminal import console
from specdec_core.choices import Runtime
from specdec_core.errors import ConfigError, SpecdecError

if TYPE_CHECKING:
    from deployments.profile.run import ProfileRun

# With no prompts, settings or factor named: a small matrix, for a first look.
DEFAULT_DELAYS = "0,200"
DEFAULT_STREAMS = "4"
DEFAULT_NUM_PROMPTS = 5
DEFAULT_MAX_TOKENS = 32
DEFAULT_WARM_UP_S = 6.0  # depth follows a change of the link within five seconds
SETTINGS_HELP = "Of plain, fixed:N, ladder and auto, as in auto:ngram, auto+ahead or auto+turns."


def _flag(panel: str, metavar: str, help: str, **options: Any) -> Any:
    return Option(rich_help_panel=panel, metavar=metavar, help=help, **options)


_service = functools.partial(_flag, "Service")
_work = functools.partial(_flag, "Requests")
_compare = functools.partial(_flag, "What is compared")
_factor = functools.partial(_flag, "Factors, varied one at a time")


def command(
    target: Target = None,
    draft: Draft = None,
    quantization: TargetQuantization = None,
    tensor_parallel: TensorParallel = None,
    out: Annotated[Path, Option(metavar="DIR", help="For the results. A run there is resumed.")] = Path("profile"),
    fresh: Annotated[bool, Option("--fresh", help="Replace the results in --out.")] = False,
    min_speedup: Annotated[float | None, Option(metavar="X", min=0, help="Exit with 1 under this speed-up.")] = None,
    config: Annotated[Path | None, _service("FILE", "The service's settings in YAML.")] = None,
    runtime: Annotated[Runtime | None, _service("ray|embedded", "How to run it.", show_default="ray")] = None,
    state_dir: Annotated[str | None, _service("DIR", "Start from what the controller has stored here.")] = None,
    server: Annotated[str | None, _service("URL", "Profile this running service instead of starting one.")] = None,
    prompts: Annotated[Path | None, _work("FILE", "JSON Lines, or text with a prompt on each line.")] = None,
    num_prompts: Annotated[int | None, _work("N", "The first N: all of a file, or 5 built-in ones.", min=1)] = None,
    num_batches: Annotated[int, _work("N", "Batches for each setting where there are several streams.", min=1)] = 3,
    max_tokens: Annotated[int, _work("N", "New tokens for each prompt.", min=2)] = DEFAULT_MAX_TOKENS,
    temperature: Annotated[float, _work("T", "0 is greedy.", min=0, max=2)] = 0.0,
    seed: Annotated[int, _work("N", "For sampling.", min=0, max=2**31)] = 0,
    chat: Annotated[bool, _work("", "Send chat turns, or text for a model with no chat template.")] = True,
    warm_up: Annotated[float, _work("SECONDS", "Unmeasured traffic before each scenario.", min=0)] = DEFAULT_WARM_UP_S,
    timeout: Annotated[float, _work("SECONDS", "For one request.", min=1)] = 900,
    settings: Annotated[str | None, _compare("LIST", SETTINGS_HELP)] = None,
    peer: Annotated[list[str] | None, _compare("NAME=URL", "Another OpenAI-compatible server. Repeatable.")] = None,
    peer_key: Annotated[list[str] | None, _compare("NAME=KEY", "Its API key, or SPECDEC_PEER_API_KEY.")] = None,
    peer_body: Annotated[list[str] | None, _compare("NAME=JSON", "Fields to add to its requests.")] = None,
    delays: Annotated[str | None, _factor("LIST", "Round trips added to the link in ms, as in 0,20,100.")] = None,
    streams: Annotated[str | None, _factor("LIST", "Requests at once, as in 1,4,16.")] = None,
    contexts: Annotated[str | None, _factor("LIST", "Prompt lengths in tokens, as in 700,7000.")] = None,
    kv_dtypes: Annotated[str | None, _factor("LIST", "The target's KV precisions, as in auto,int8.")] = None,
) -> None:
    """Measure whether speculation pays for your models, hardware and prompts, and write a report with charts."""
    from deployments.profile import options, service
    from deployments.profile.client import Endpoint
    from deployments.profile.matrix import ProfileMatrix, describe_service
    from deployments.profile.progress import ProgressBar
    from deployments.profile.prompts import BUILT_IN, fingerprint, read_prompts
    from deployments.profile.results import open_results
    from deployments.profile.run import ProfileRun

    if server and (target or draft or quantization or tensor_parallel or config or runtime or state_dir or kv_dtypes):
        raise ConfigError(
            "--server leaves no room for --target, --draft, --quantization, --tensor-parallel, --config, --runtime, "
            "--state-dir or --kv-dtypes"
        )
    if not (prompts or settings or peer or delays or streams or contexts or kv_dtypes):
        delays, streams = "0" if draft == "none" else DEFAULT_DELAYS, DEFAULT_STREAMS
    service_config = config_from(locals() | {"host": "127.0.0.1", "http_port": 0, "grpc_port": 0})
    api_key = options.check_key(service_config.settings_key)
    running = Endpoint(options.parse_url("--server", server), api_key) if server else None
    peers = options.parse_peers(peer or (), peer_key or (), peer_body or ())
    available = read_prompts(prompts or BUILT_IN)
    if num_prompts and num_prompts > len(available):
        raise ConfigError(f"--num-prompts: there are only {len(available)} prompts")
    matrix = ProfileMatrix(
        service={"url": running.url} if running else describe_service(service_config),
        settings=options.parse_settings(settings),
        peers={name: endpoint.url for name, endpoint in peers.items()},
        peer_bodies={name: endpoint.body for name, endpoint in peers.items()},
        scenarios=options.parse_scenarios(delays, streams, contexts, kv_dtypes),
        prompts_sha256=fingerprint(available),
        num_prompts=num_prompts or (len(available) if prompts else DEFAULT_NUM_PROMPTS),
        num_batches=num_batches,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        chat=chat,
    )
    path = out / "results.json"
    results = open_results(path, matrix, fresh=fresh)
    bar = ProgressBar(console, results, available, warm_up)
    own_service = functools.partial(service.own_service, service_config, state_dir, bar)
    run = ProfileRun(
        results=results,
        path=path,
        prompts=available,
        start_service=(lambda _: contextlib.nullcontext(running)) if running else own_service,
        peers=peers,
        warm_up_s=warm_up,
        timeout_s=timeout,
        progress=bar,
    )
    _run_and_report(run, bar, min_speedup)


def _run_and_report(
    run: "ProfileRun", bar: contextlib.AbstractContextManager[object], min_speedup: float | None
) -> None:
    from deployments.profile.report import write_report
    from deployments.profile.run import run_matrix
    from deployments.profile.verdict import missed_gate, verdict

    folder = run.path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        run.results.save(run.path)
    except OSError as error:
        raise ConfigError(f"--out: cannot write to {folder}: {error.strerror}") from None
    try:
        with bar:
            run_matrix(run)
    except (KeyboardInterrupt, SystemExit):
        write_report(run.results, folder)
        console.print(f"Interrupted. What was measured is in {folder}, and the same command resumes the run.")
        raise
    summaries = write_report(run.results, folder)
    if not any(cell.num_answers for summary in summaries for cell in summary.cells.values()):
        raise SpecdecError(verdict(summaries)[0])
    print("\n".join(verdict(summaries)))
    console.print(f"The report is {folder / 'report.md'}")
    if min_speedup is not None and (reason := missed_gate(summaries, min_speedup)):
        raise SpecdecError(f"--min-speedup: {reason}")
