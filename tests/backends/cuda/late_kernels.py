"""Lists the kernels that compile after an engine's warm-up: `python -m ...late_kernels CASE...`.

Launches are only noted, as Triton would specialise them for an H100. That needs a process of its
own, since its interpreter specialises nothing.
"""

import random
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import torch
import triton

from tests.backends.cuda.cross_compile import pretend_driver
from tests.backends.cuda.sweep import H100
from tests.support import pooling
from tests.support.drafts import random_head
from tests.support.engine import open_engine
from tests.support.gpu import HostOnlyBackend
from tests.support.tiny import HYBRID, save, tiny_model
from tests.support.vision import VISION_FAMILIES, picture, tiny_vision
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.core.adapters import AdapterWeights, LowRank
from whimbrel.core.request import MediaSpan, Pooling, Request
from whimbrel.core.sampling import SamplingParams

WIDE = {"hidden_size": 512, "intermediate_size": 4096, "head_dim": 128, "num_hidden_layers": 1}
TEXT_CASES = {
    "dense": ("llama", WIDE, {}),
    "few at once": ("llama", WIDE, {"max_num_seqs": 3, "logprobs_mode": "processed_logprobs"}),
    "int4": ("llama", WIDE, {"quantization": "int4"}),
    "dense fp8": ("llama", WIDE, {"quantization": "fp8"}),
    "fp8": ("qwen3_moe", {"head_dim": 128}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "adapters": ("llama", {}, {"enable_lora": True}),
    "deterministic": ("gpt_oss", {}, {"deterministic": True}),
    **{name: (name, {}, {}) for name in (HYBRID, "gemma4_text", "deepseek_v3", "deepseek_v32")},
    "deepseek_v4": ("deepseek_v4", {}, {}),
    **{kind: ("llama", {}, {"speculative": kind}) for kind in ("ngram", "eagle3", "dflash")},
    "a hybrid draft": (HYBRID, {}, {"speculative": "itself"}),
}
CASES = [*TEXT_CASES, "modernbert", "idefics3", "qwen2_5_vl", "qwen3_vl", "gemma4_unified"]
CONTEXT = 6000


class NotingGpu(Gpu):
    """Its integer results are all zeros."""

    def empty(self, *shape, dtype=torch.float32):
        return (torch.empty if dtype.is_floating_point else torch.zeros)(shape, dtype=dtype)

    def _run(self, kernel, grid, *arguments, **options):
        kernel.warmup(*arguments, grid=grid, **options)


def open_noting(settings, dtype, _):
    own = {"device": torch.device("cpu"), "memory": 2**35, "deterministic": settings.deterministic}
    return HostOnlyBackend(dtype, gpu=NotingGpu(**asdict(H100) | own))


def save_with_draft(family, sizes, flags, folder):
    """Save a tiny model, and the kind of draft that `flags` name. Returns the flags to open it."""
    kind = flags.get("speculative")
    has_head = kind in ("eagle3", "dflash")
    save(
        model := tiny_model(family, **sizes, **{"num_hidden_layers": 3} if has_head else {}), folder
    )
    if has_head:
        flags = flags | {"speculative": random_head(model, kind).save(folder / "head")}
    elif kind == "itself":
        flags = flags | {"speculative": folder}
    return flags | {"speculative_adaptive": False}


def open_case(case, folder):
    flags = {"device": "cuda", "dtype": "bfloat16"}
    if case in VISION_FAMILIES:
        return open_engine(tiny_vision(case, folder).folder, max_total_tokens=2**14, **flags)
    if case not in TEXT_CASES:
        return open_engine(pooling.write_embedder(folder, case), **flags)
    family, sizes, own = TEXT_CASES[case]
    own = save_with_draft(family, sizes | {"max_position_embeddings": CONTEXT}, own, folder)
    return open_engine(folder, max_total_tokens=2**15, **flags, **own)


def an_image(engine, rng):
    config = engine._runner.images.vision.tower.config
    whole = picture(rng.randrange(20, 200), rng.randrange(20, 200))
    tile, cell = config.tiles(whole, str).images[0], config.cell_pixels
    tokens = tile.width * tile.height // cell**2
    return MediaSpan(1, 1 + tokens, rng.randbytes(8), tile.width // cell, tile.tobytes())


def an_adapter(engine):
    def factors(rows, columns):
        return LowRank(1, bytes(2 * columns), bytes(2 * rows))

    shapes = engine.limits.adapters.shapes
    weights = AdapterWeights(b"a", {name: factors(*shape) for name, shape in shapes.items()})
    engine.share_adapter(weights.digest, weights)
    return weights.digest


def serve(engine):
    """Waves of requests of all lengths and kinds, which join steps that are under way."""
    rng, ids, longest = random.Random(0), iter(range(10**6)), engine.limits.context - 9
    adapter = an_adapter(engine) if engine.limits.adapters else None
    if speculator := engine._speculator:  # any depth, as the policy might choose
        speculator.choose = lambda count: rng.choice([None, *speculator.shapes_for(max(count, 1))])
    for wave in range(60):
        count = 300 if wave == 40 else int(12 ** rng.random() ** 3)
        for _ in range(count):
            length = int(min(longest, 9000 // count) ** rng.random())
            media = (an_image(engine, rng),) if engine._runner.images and count < 9 else ()
            length = max(length, media[0].end + 1) if media else length
            scores = {
                name: rng.choice([None, None, 0, 3]) for name in ("logprobs", "prompt_logprobs")
            }
            params = SamplingParams(max_tokens=rng.randrange(1, 9), ignore_eos=True, **scores)
            own = {"media": media, "adapter_digest": rng.choice([None, adapter])}
            if not engine.limits.generates:
                params, own = SamplingParams(max_tokens=0), {"pooling": Pooling()}
            engine.add(Request(next(ids), rng.choices(range(50), k=length), params, **own))
        for _ in range(rng.choice([1, 2, 12]) if wave < 59 else 10**4):
            if engine.busy:
                engine.step()


def scaled_mm(a, b, *_, out_dtype, **__):
    return torch.empty(len(a), b.shape[1], dtype=out_dtype)


def late_kernels(case):
    seen = {}

    def note(kernel, key, *_):
        seen[kernel.__name__, key] = None

    pretend_driver("sm_90")
    with (
        patch.object(triton.JITFunction, "_do_compile", note),
        patch("whimbrel.loader.device._open_gpu", open_noting),
        patch.object(HostOnlyBackend, "cache_memory", lambda *_: 2**30),
        patch("torch.nn.functional.linear", lambda x, w, _: x.new_empty(len(x), len(w))),
        patch("torch._scaled_mm", scaled_mm),
        patch("torch.bmm", lambda a, b, out=None: a.new_empty(*a.shape[:2], b.shape[2])),
        tempfile.TemporaryDirectory() as folder,
    ):
        engine = open_case(case, Path(folder))
        engine.warm_up()
        early = len(seen)
        serve(engine)
    return [f"{case}: {name} {key}" for name, key in list(seen)[early:]]


if __name__ == "__main__":
    sys.exit("\n".join(line for case in sys.argv[1:] for line in late_kernels(case)) or None)
