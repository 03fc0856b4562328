"""A span for each finished request, if OpenTelemetry is installed. Its SDK decides where spans go."""

from collections.abc import Callable, Mapping

from hisparse.metrics.requests import RequestReport

# From the report, its figures by name, and the request's headers, which may name a parent span.
SpanWriter = Callable[[RequestReport, Mapping[str, float], Mapping[str, str]], None]


def span_writer() -> SpanWriter | None:
    try:
        from opentelemetry import propagate, trace
    except ImportError:
        return None
    tracer = trace.get_tracer_provider().get_tracer("hisparse")

    def write(report: RequestReport, figures: Mapping[str, float], headers: Mapping[str, str]) -> None:
        start, kind = int(report.arrived * 1e9), trace.SpanKind.SERVER
        span = tracer.start_span("hisparse.request", propagate.extract(headers), kind, start_time=start)
        about = {"id": report.id, "choice": report.choice, "state": report.state}
        for name, value in {**about, **figures, "transfer_error": report.transfer_error}.items():
            if isinstance(value, str | int | float):
                span.set_attribute(f"hisparse.{name}", value)
        if report.state == "error":
            span.set_status(trace.StatusCode.ERROR)
        span.end(start + int(sum(report.seconds.values()) * 1e9))

    return write
