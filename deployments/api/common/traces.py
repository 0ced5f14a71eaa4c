"""OpenTelemetry traces. A call's spans are written when it ends, from the timings that its log line holds."""

import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

TRACES_PATH = "/v1/traces"
OUR_FAULTS = ("unavailable", "error")  # by convention, a server's span is no error where the client is at fault
# The fields that OpenTelemetry has a name for. The others go under "specdec.".
CONVENTIONAL_NAMES = {
    "reply_id": "gen_ai.response.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}


class Traces:
    """A thread sends the spans in batches, and drops them if the collector does not keep up."""

    def __init__(self, endpoint: str) -> None:
        ours = Resource.create({"service.name": "specdec", "service.version": version("specdec")})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
        url = endpoint.rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("specdec")

    def add(self, name: str, fields: Mapping[str, Any], headers: Mapping[str, str]) -> str:
        """Trace a call that ends now, under the `traceparent` in its headers if it has one. Returns the trace's id."""
        end_ns = time.time_ns()
        start_ns = end_ns - _ns(fields["total_ms"])
        span = self._tracer.start_span(
            name,
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {CONVENTIONAL_NAMES.get(field, f"specdec.{field}"): value for field, value in fields.items()},
            start_time=start_ns,
        )
        if fields["outcome"] in OUR_FAULTS:
            span.set_status(StatusCode.ERROR, fields.get("cause"))
        if "first_token_ms" in fields:
            self._add_phases(span, start_ns + _ns(fields["first_token_ms"]), fields)
        span.end(end_ns)
        return format_trace_id(span.get_span_context().trace_id)

    def _add_phases(self, parent: Span, first_token_ns: int, fields: Mapping[str, Any]) -> None:
        """Add a span for each phase, placed relative to the first token, since the target has a clock of its own."""
        prefill_start_ns = first_token_ns - _ns(fields["prefill_ms"])
        for name, start_ns in (
            ("queue", prefill_start_ns - _ns(fields["queue_ms"])),
            ("prefill", prefill_start_ns),
            ("decode", first_token_ns),
        ):
            span = self._tracer.start_span(name, set_span_in_context(parent), start_time=start_ns)
            span.end(start_ns + _ns(fields[f"{name}_ms"]))

    def close(self) -> None:
        self._provider.shutdown()


def _ns(ms: float) -> int:
    return round(ms * 1e6)
