"""Speculation on a CPU, over our own plain decoding in the same minute. All answers are greedy.

    python benchmarks/speculation.py [CASE ...] [--head FOLDER]

The head case needs a head for SmolLM2-135M, from examples/train_eagle3.py or train_dflash.py.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

from cpu import MODELS

from whimbrel import LLM, SamplingParams

CHATS = [
    "Why is the sky blue on Earth but not on Mars?",
    "Write a polite note asking my neighbour to move their car.",
    "Write a Python function that merges two sorted lists.",
    "Give me a plan for a rainy weekend with two children.",
    "What is the difference between a virus and a bacterium?",
    "How do I work out 15% of 240? Show the steps.",
]
TEXT = (
    "The whimbrel is a wading bird with a long, curved bill. It breeds on moors in the far north, "
    "and spends the winter on the coasts of Africa and South America. Some of them fly for five "
    "days without landing. They feed on small crabs, which they pull from burrows in the mud."
)
CODE = """def total_price(items, tax):
    price = 0
    for item in items:
        if item.in_stock:
            price += item.cost * item.count
    return round(price * (1 + tax), 2)"""
EDITS = [
    f"Repeat this text word for word, but replace 'five' with 'six':\n\n{TEXT}",
    f"Rename the variable price to total in this code, and show the result:\n\n{CODE}",
    f"Copy the following text exactly.\n\n{TEXT}",
]

Work = Callable[[LLM], list]


def chats(prompts: list[str], tokens: int) -> list[Work]:
    params = SamplingParams(max_tokens=tokens, temperature=0)
    return [
        lambda llm, p=p: llm.chat([{"role": "user", "content": p}], params, use_tqdm=False)
        for p in prompts
    ]


def noise(streams: int, tokens: int, rounds: int) -> list[Work]:
    """Tokens drawn from a few at random, so there is always a draft and it is never a good one."""
    bias = dict.fromkeys(range(1000, 1012), 100)

    def work(seed: int) -> Work:
        prompts = [random.Random(seed + n).choices(list(bias), k=8) for n in range(streams)]
        params = SamplingParams(
            max_tokens=tokens, temperature=9, top_k=12, logit_bias=bias, seed=seed
        )
        return lambda llm: llm.generate(prompts, params, use_tqdm=False)

    return [work(1000 * index) for index in range(rounds)]


def crowd(rounds: int) -> list[Work]:
    messages = [[{"role": "user", "content": f"{n}. {CHATS[n % len(CHATS)]}"}] for n in range(32)]
    params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True)
    return [lambda llm: llm.chat(messages, params, use_tqdm=False)] * rounds


def compare(title: str, plain: LLM, fast: LLM, works: list[Work], *, exact: bool = True) -> None:
    """Compare speeds from the first token to the last, over alternating runs.

    A tree is not `exact`: it may settle a near-tie otherwise, and the answers then differ.
    """
    seconds, tokens, before = [0.0, 0.0], [0, 0], fast._engine.load()
    for work in works:
        both = [work(llm) for llm in (plain, fast)]
        answers = [[result.outputs[0].token_ids for result in each] for each in both]
        assert answers[0] == answers[1] or not exact
        for index, results in enumerate(both):
            tokens[index] += sum(len(answer) - 1 for answer in answers[index])
            seconds[index] += max(result.metrics.finished_time for result in results)
            seconds[index] -= max(result.metrics.first_token_time for result in results)
    after = fast._engine.load()
    checks, accepted = after.verified - before.verified, after.accepted - before.accepted
    slower, faster = (count / time for count, time in zip(tokens, seconds, strict=True))
    print(
        f"{title:44}{faster / slower:5.2f}x  ({faster:.1f} and {slower:.1f} tokens/s; "
        f"{checks} verifications of {accepted / max(checks, 1):.2f})",
        flush=True,
    )


def load(model: str, form: str = "int4", **flags: object) -> LLM:
    return LLM(MODELS[model], device="cpu", quantization=form, max_total_tokens=8192, **flags)


def trained_head(head: str, form: str) -> None:
    chain = {"speculative_steps": 4, "speculative_adaptive": False}
    tree = chain | {"speculative_topk": 4, "speculative_tokens": 16}
    is_dflash = "dflash" in Path(head, "config.json").read_text()
    title = f"135M {form}, {'DFlash' if is_dflash else 'EAGLE-3'}"
    with load("135m", form) as plain:
        for name, flags in ("chain of 4", chain), ("tree of 16", tree), ("adaptive", {}):
            with load("135m", form, speculative=head, **flags) as fast:
                works = chats(CHATS, 128)
                compare(f"{title}: {name}", plain, fast, works, exact=flags is not tree)
        with load("135m", form, speculative=head) as fast:
            compare(f"{title}: useless", plain, fast, noise(1, 128, 8))
            compare(f"{title}: crowd", plain, fast, crowd(4))


def main() -> None:
    cases = ["draft", "ngram", "useless", "crowd", "head"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--head")
    options = parser.parse_args()
    if "head" in options.cases and not options.head:
        parser.error("the head case needs --head")
    wanted = options.cases or cases[: None if options.head else -1]
    for drafter, own, works in (
        (MODELS["135m"], "draft", chats(CHATS, 64)),
        ("ngram", "ngram", chats(EDITS, 96)),
    ):
        every = {own: works, "useless": noise(1, 48, 16), "crowd": crowd(2)}
        if chosen := [case for case in every if case in wanted]:
            with load("1.7b") as plain, load("1.7b", speculative=drafter) as fast:
                for case in chosen:
                    compare(f"1.7B, {drafter.rpartition('/')[2]}: {case}", plain, fast, every[case])
    for form in ("int8", "int4") if "head" in wanted else ():  # the head learns from the first
        trained_head(options.head, form)


if __name__ == "__main__":
    main()
