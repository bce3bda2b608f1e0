"""Prometheus metrics, under our names and under those that vLLM's dashboards read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from whimbrel.core.memory import MemoryBudget
from whimbrel.core.request import SchedulerStats
from whimbrel.frontend.client import EngineClient
from whimbrel.frontend.job import Job
from whimbrel.frontend.request_state import RequestState

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]

# Ours, without `whimbrel_`, and the names without `vllm:` under which each is repeated.
_VLLM_NAMES = {
    "requests_running": ["num_requests_running"],
    "requests_waiting": ["num_requests_waiting"],
    "kv_cache_usage_ratio": ["kv_cache_usage_perc"],
    "requests": ["request_success"],
    "prompt_tokens": ["prompt_tokens", "prefix_cache_queries"],
    "cached_tokens": ["prefix_cache_hits"],
    "generation_tokens": ["generation_tokens"],
    "preemptions": ["num_preemptions"],
    "request_duration_seconds": ["e2e_request_latency_seconds"],
    "time_to_first_token_seconds": ["time_to_first_token_seconds"],
    "inter_token_latency_seconds": ["inter_token_latency_seconds"],
    "time_per_output_token_seconds": ["request_time_per_output_token_seconds"],
    "queue_time_seconds": ["request_queue_time_seconds"],
    "prefill_time_seconds": ["request_prefill_time_seconds"],
    "decode_time_seconds": ["request_decode_time_seconds"],
    "request_prompt_tokens": ["request_prompt_tokens"],
    "request_generation_tokens": ["request_generation_tokens"],
    "request_max_generation_tokens": ["request_max_num_generation_tokens"],
}


class Metrics(Collector):
    """The metrics of the model that is served as `model_name`. They outlast its engine."""

    def __init__(self, model_name: str, memory: MemoryBudget) -> None:
        self.model_name, self._memory = model_name, memory
        self._engine: EngineClient | None = None
        self.awaiting_load = 0  # requests
        self._past_tokens = self._past_preemptions = 0  # of earlier engines
        self._recorded = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="whimbrel", registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _TOKENS) -> Histogram:
            return Histogram(f"whimbrel_{name}", meaning, buckets=buckets, registry=registry)

        def timer(name: str, meaning: str) -> Histogram:
            return histogram(f"{name}_seconds", meaning, _SECONDS)

        self._requests = counter("requests", "Answers that ended, by how", "finish_reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self._cached = counter("cached_tokens", "Prompt tokens that the cache supplied")
        self._first = timer("time_to_first_token", "From arrival to an answer's first token")
        self._each = timer("time_per_output_token", "An answer's mean gap between tokens")
        self._whole = timer("request_duration", "From arrival to an answer's end")
        self._queue = timer("queue_time", "From arrival to an answer's first step")
        self._prefill = timer("prefill_time", "From an answer's first step to its first token")
        self._decode = timer("decode_time", "From an answer's first token to its end")
        self._prompt_length = histogram("request_prompt_tokens", "A finished answer's prompt")
        self._length = histogram("request_generation_tokens", "A finished answer's tokens")
        self._longest = histogram("request_max_generation_tokens", "A prompt's longest answer")
        self._gaps = timer("inter_token_latency", "Between two steps that added to one answer")
        for reason in "stop", "length", "abort":
            self._requests.labels(reason)  # a rate would miss a series' first event

    @contextmanager
    def following(self, engine: EngineClient) -> Iterator[None]:
        """Report on `engine` until the block ends."""
        self._engine, engine.on_token_gap = engine, self._gaps.observe
        try:
            yield
        finally:
            self._engine = None
            self._past_tokens += engine.generated_tokens
            self._past_preemptions += engine.stats.preemptions

    def observe(self, job: Job) -> None:
        """Count a job that has ended, or was cancelled."""
        if any(choice.state.first_token_time for choice in job.choices):
            self._prompt.inc(job.prompt_tokens)
            self._cached.inc(job.cached_tokens)
        for choices in job.by_prompt:
            states = [choice.state for choice in choices]
            for state in states:
                self._observe_answer(state, job.arrival)
            if all(state.finish_reason for state in states):
                self._longest.observe(max(len(state.tokens) for state in states))

    def collect(self) -> Iterator[Metric]:
        for metric in (*self._engine_metrics(), *self._recorded.collect()):
            yield metric
            for name in _VLLM_NAMES.get(metric.name.removeprefix("whimbrel_"), ()):
                yield self._renamed(metric, f"vllm:{name}")

    def _observe_answer(self, state: RequestState, arrival: float) -> None:
        self._requests.labels(state.finish_reason or "abort").inc()
        if state.first_token_time:
            waited = state.first_token_time - arrival
            self._first.observe(waited)
            self._queue.observe(waited - state.prefill_seconds)
            self._prefill.observe(state.prefill_seconds)
        if state.finish_reason:
            decoding = state.finished_time - state.first_token_time
            self._whole.observe(state.finished_time - arrival)
            self._decode.observe(decoding)
            self._prompt_length.observe(len(state.request.prompt))
            self._length.observe(len(state.tokens))
            if (gaps := len(state.tokens) - 1) > 0:
                self._each.observe(decoding / gaps)

    def _engine_metrics(self) -> Iterator[Metric]:
        engine = self._engine
        stats = engine.stats if engine else SchedulerStats(0, 0, 0, 0, 0)
        generated = self._past_tokens + (engine.generated_tokens if engine else 0)
        preemptions = self._past_preemptions + stats.preemptions
        # A request that is on its way to the engine, or whose grammar is compiling, waits too.
        waiting = max(stats.waiting, engine.open_requests - stats.running) if engine else 0
        usage = stats.pages_in_use / max(stats.pages_total, 1)
        gauges = {
            "model_loaded": ("1 while the model is in memory", engine is not None),
            "requests_running": ("Answers in the engine's running batch", stats.running),
            "requests_waiting": ("Answers in the queue", waiting + self.awaiting_load),
            "kv_pages_in_use": ("Cache pages held by live requests", stats.pages_in_use),
            "kv_pages": ("Cache pages in the pool", stats.pages_total),
            "kv_cache_usage_ratio": ("The share of the pool that live requests hold", usage),
            "request_memory_bytes": ("Reserved by requests in flight", self._memory.held),
            "speculative_accept_length": ("Tokens for each verification", stats.accept_length),
        }
        counters = {
            "preemptions": ("Times an answer gave up its pages to others", preemptions),
            "generation_tokens": ("Tokens generated", generated),
        }
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (meaning, value) in values.items():
                yield family(f"whimbrel_{name}", meaning, value)

    def _renamed(self, metric: Metric, name: str) -> Metric:
        """Copy `metric` under one of vLLM's names, with vLLM's labels."""
        copy = Metric(name, metric.documentation, metric.type)
        for sample in metric.samples:
            labels = {"model_name": self.model_name, **sample.labels}
            if "finish_reason" in labels:
                labels["finished_reason"] = labels.pop("finish_reason")
            copy.add_sample(name + sample.name.removeprefix(metric.name), labels, sample.value)
        return copy


class LabelledMetrics(Collector):
    """The metrics of several models, told apart by the label `model_name`."""

    def __init__(self, models: Sequence[Metrics]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        for alike in zip(*(model.collect() for model in self._models), strict=True):
            first = alike[0]
            if first.name == "whimbrel_request_memory_bytes":  # which all models share
                yield first
                continue
            merged = Metric(first.name, first.documentation, first.type)
            for model, metric in zip(self._models, alike, strict=True):
                for sample in metric.samples:
                    labels = {"model_name": model.model_name, **sample.labels}
                    merged.add_sample(sample.name, labels, sample.value)
            yield merged
