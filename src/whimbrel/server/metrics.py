"""Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from whimbrel.frontend.client import EngineClient
from whimbrel.frontend.job import Job

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="whimbrel", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            name = f"whimbrel_{name}_seconds"
            return Histogram(name, meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Answers that ended, by how", "finish_reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self._cached = counter("cached_tokens", "Prompt tokens that the cache supplied")
        self._first = histogram("time_to_first_token", "From arrival to an answer's first token")
        self._each = histogram("time_per_output_token", "An answer's mean gap between tokens")
        self._whole = histogram("request_duration", "From arrival to an answer's end")

    def observe(self, job: Job) -> None:
        states = [choice.state for choice in job.choices]
        if any(state.first_token_time for state in states):
            self._prompt.inc(job.prompt_tokens)
            self._cached.inc(job.cached_tokens)
        for state in states:
            self._requests.labels(state.finish_reason or "abort").inc()
            if state.first_token_time:
                self._first.observe(state.first_token_time - job.arrival)
            if state.finish_reason:
                self._whole.observe(state.finished_time - job.arrival)
                if (gaps := len(state.tokens) - 1) > 0:
                    self._each.observe((state.finished_time - state.first_token_time) / gaps)

    def collect(self) -> Iterator[Metric]:
        engine, stats = self._engine, self._engine.stats
        # A request that is on its way to the engine, or whose grammar is compiling, waits too.
        waiting = max(stats.waiting, engine.open_requests - stats.running)
        gauges = {
            "requests_running": ("Answers in the engine's running batch", stats.running),
            "requests_waiting": ("Answers in the queue", waiting),
            "kv_pages_in_use": ("Cache pages held by live requests", stats.pages_in_use),
            "kv_pages": ("Cache pages in the pool", stats.pages_total),
            "speculative_accept_length": ("Tokens for each verification", stats.accept_length),
        }
        counters = {
            "preemptions": ("Times an answer gave up its pages to others", stats.preemptions),
            "generation_tokens": ("Tokens generated", engine.generated_tokens),
        }
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (meaning, value) in values.items():
                yield family(f"whimbrel_{name}", meaning, value)
