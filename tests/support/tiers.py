"""Runs engines that save their prefix cache, and looks into their folders."""

from contextlib import closing, contextmanager

from tests.support.engine import open_engine, random_prompt, run

PARAMS = {"max_tokens": 5, "seed": 5, "temperature": 0.2, "logprobs": 2, "ignore_eos": True}
PROMPT = random_prompt(135)
HIT = 128  # on every back end


@contextmanager
def saving(model, folder, **flags):
    """An engine that ends in the orderly way."""
    flags = {"device": "cpu", "threads": 1, "max_num_seqs": 4, "cache_dir": folder} | flags
    with closing(open_engine(model, **flags)) as engine:
        yield engine
        engine.save(closing=True)


def ask(model, folder, prompt=PROMPT, **flags):
    """Start an engine for one answer."""
    with saving(model, folder, **flags) as engine:
        return run(engine, [prompt], **PARAMS)[0]


def check_restart(model, folder, **flags):
    cold, warm = ask(model, folder, **flags), ask(model, folder, **flags)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, HIT)
    assert warm == cold


def page_files(folder):
    return sorted(path for path in folder.glob("*/*") if len(path.name) == 64)
