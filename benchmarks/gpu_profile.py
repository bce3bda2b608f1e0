"""Where a GPU's time goes, by kernel: for one stream, for prefill, and under load.

    python benchmarks/gpu_profile.py MODEL [--quantization FORMAT]

The models and their check are those of gpu.py. Idle time shows a GPU that waits for its host.
Tracing slows the host, so each load's whole time is also given without it. A trace runs only from
the first kernel to the last.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_models import CONFIGS, checked

# Requests, and the tokens of each one's prompt and answer.
LOADS = (1, 128, 256), (64, 1024, 1), (256, 1024, 256)
IDLE = "(idle)"
SMALLEST_SHARE = 0.005


def traced(work: Callable[[], object]) -> list[dict[str, Any]]:
    """The events of a Chrome trace of `work`, from all threads and with the kernels of graphs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        return json.loads(path.read_bytes())["traceEvents"]


def time_by_kernel(events: list[dict[str, Any]]) -> Counter[str]:
    """Microseconds by name, which add up to the time from the first kernel to the end of the last.

    Time that two kernels share counts for the first, since one that starts early waits for it.
    """
    on_gpu = (e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    spans = sorted((e["ts"], e["ts"] + e["dur"], e["name"]) for e in on_gpu)
    if not spans:
        raise RuntimeError("the trace has no GPU kernels: PyTorch's profiler needs CUPTI")
    times: Counter[str] = Counter()
    busy_until = spans[0][0]
    for start, end, name in spans:
        times[IDLE] += max(start - busy_until, 0)
        times[name] += max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    return times


def table(times: Counter[str]) -> str:
    total = times.total()
    rows = [row for row in times.most_common() if row[1] >= SMALLEST_SHARE * total]
    rows.append(("(the rest)", sum(x for x in times.values() if x < SMALLEST_SHARE * total)))
    return "\n".join(f"{x / total:8.1%}{x / 1e3:10.1f} ms  {name[:80]}" for name, x in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=CONFIGS, metavar="MODEL", help=", ".join(CONFIGS))
    parser.add_argument("--quantization", choices=["int4", "fp8"], help="FP8 has an FP8 cache")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    cache = {"kv_cache_dtype": "fp8"} if options.quantization == "fp8" else {}
    with checked(options.model, options.quantization, **cache) as run:
        for load in LOADS:
            run.warm_up(*load)
        rates = [run.rate(*load) for load in LOADS]  # before the profiler has attached itself
        profiles = [time_by_kernel(traced(partial(run.rate, *load))) for load in LOADS]
    print(torch.cuda.get_device_name())
    for (requests, prompt, answer), rate, times in zip(LOADS, rates, profiles, strict=True):
        seconds = f"{requests * answer / rate:.3f} s, and {times.total() / 1e6:.3f} s in the trace"
        print(f"\n{requests} × ({prompt} + {answer}): {seconds}\n{table(times)}")


if __name__ == "__main__":
    main()
