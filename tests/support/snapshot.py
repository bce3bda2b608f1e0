"""Shows that a change leaves the CPU's results as they were, in every family and format.

    python -m tests.support.snapshot FILE

If FILE does not exist, this saves a digest of each case's logprobs there. If it does, this names
the cases whose bits have changed. Bits depend on the instruction set, so stay on one machine.
"""

import hashlib
import json
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from tests.support.engine import open_engine, random_prompt, run
from tests.support.gguf_file import gguf_checkpoint
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import FAMILIES, save, tiny_model

_FLAGS = [
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"quantization": "int4"},
    {"quantization": "int8"},
    {"quantization": "fp8"},
    {"kv_cache_dtype": "fp8"},
    {"speculative": "ngram", "speculative_adaptive": False},
]


def cases():
    """A name, a function that writes the checkpoint into a folder, and engine flags."""
    for family in "llama", "qwen2", "qwen3", *FAMILIES:
        write = partial(save, tiny_model(family))
        for flags in [{}, *_FLAGS] if family in ("llama", "qwen3_moe") else [{}, _FLAGS[0]]:
            yield f"{family} {flags}", write, flags
    for name, scheme in SCHEMES.items():
        yield name, lambda folder, scheme=scheme: quantized_checkpoint(folder, scheme)[0], {}
    for kind in "F16", "Q8_0", "Q4_0", "Q4_K", "Q6_K":
        yield f"GGUF {kind}", lambda folder, kind=kind: gguf_checkpoint(folder, kind)[0], {}


def digest(model, flags):
    """Of chunked prompts, of decoding, and of the same again from the prefix cache."""
    prompts = [random_prompt(length, length) for length in (150, 9, 40)]
    params = {"max_tokens": 12, "seed": 1, "logprobs": 4, "ignore_eos": True}
    sizes = {"max_num_batched_tokens": 64, "max_model_len": 256, "threads": 1}
    with closing(open_engine(model, device="cpu", **sizes, **flags)) as engine:
        answers = run(engine, prompts, prompt_logprobs=2, **params) + run(engine, prompts, **params)
    rows = [row for answer in answers for row in answer.prompt_logprobs + answer.logprobs]
    values = [(row.token, row.logprob, row.top) for row in rows]
    return hashlib.sha256(repr(values).encode()).hexdigest()


def main(path):
    digests = {}
    for name, write, flags in cases():
        with tempfile.TemporaryDirectory() as folder:
            digests[name] = digest(write(Path(folder)), flags)
    if not path.exists():
        path.write_text(json.dumps(digests, indent=1))
        print(f"saved {len(digests)} cases")
        return
    saved = json.loads(path.read_text())
    if changed := [name for name in saved if saved[name] != digests.get(name)]:
        sys.exit(f"changed: {', '.join(changed)}")
    print(f"{len(saved)} cases have the same bits")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
