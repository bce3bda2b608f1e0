"""A page's hash covers all that its cache entries depend on, and nothing else."""

import os
import subprocess
import sys

import pytest

from whimbrel.core.request import MediaSpan, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.scheduler.hashing import PromptHasher

PROMPT = list(range(18))  # four full pages


def hashes(prompt=PROMPT, hasher=None, **fields):
    return (hasher or PromptHasher(4))(Request(0, prompt, SamplingParams(), **fields))


def equal_pages(one, other):
    return [a == b for a, b in zip(one.pages, other.pages, strict=True)]


def test_a_page_stands_for_its_whole_prefix():
    changed = [*PROMPT[:5], 99, *PROMPT[6:]]
    assert equal_pages(hashes(), hashes(changed)) == [True, False, False, False]
    assert len(set(hashes([7] * 16).pages)) == 4


def test_salts_adapters_and_encoder_inputs_share_no_page():
    variants = [{}, {"cache_salt": ""}, {"cache_salt": "a"}, {"cache_salt": "\ud800"}]
    variants += [{"adapter_digest": b"a"}, {"encoder_input": b"a"}]
    variants += [{"cache_salt": "a", "adapter_digest": b"b"}, {"cache_salt": "ab"}]
    hasher = PromptHasher(4)
    pages = {page for fields in variants for page in hashes(hasher=hasher, **fields).pages}
    assert len(pages) == 4 * len(variants)


@pytest.mark.parametrize(("start", "end", "unaffected"), [(0, 2, 0), (7, 9, 1), (8, 12, 2)])
def test_an_image_changes_the_pages_from_the_first_that_it_overlaps(start, end, unaffected):
    hasher = PromptHasher(4)
    cat, dog, wider = (
        hashes(hasher=hasher, media=(MediaSpan(start, stop, digest),))
        for stop, digest in [(end, b"cat"), (end, b"dog"), (end + 1, b"dog")]
    )
    expected = [page < unaffected for page in range(4)]
    assert equal_pages(cat, dog) == equal_pages(dog, wider) == expected
    assert equal_pages(cat, hashes()) == expected


def test_an_answer_is_hashed_as_a_prompt_would_be():
    grown = hashes(PROMPT[:6])
    grown.extend(PROMPT, 15)
    assert grown.pages == hashes().pages[:3]


def test_choices_share_their_prompts_hashes_but_not_their_answers():
    hasher = PromptHasher(4)
    first, second = hashes(list(PROMPT), hasher), hashes(list(PROMPT), hasher)
    assert all(a is b for a, b in zip(first.pages, second.pages, strict=True))
    first.extend([*PROMPT, 1, 2], 20)
    assert [len(each.pages) for each in (first, second, hashes(PROMPT, hasher))] == [5, 4, 4]


def test_another_process_computes_the_same_hashes():
    fields = 'cache_salt="salt", adapter_digest=b"lora", media=(MediaSpan(3, 6, b"cat"),)'
    code = f"from tests.scheduler.test_hashing import *; print(hashes({fields}).pages)"
    other = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    own = hashes(cache_salt="salt", adapter_digest=b"lora", media=(MediaSpan(3, 6, b"cat"),))
    assert other.strip() == repr(own.pages)
    assert [len(page) for page in own.pages] == [16] * 4
