"""`AsyncLLM`."""

import asyncio
from dataclasses import replace

import pytest

from tests.support import toy
from whimbrel import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams, WhimbrelError

SCORED = SamplingParams(n=2, seed=1, max_tokens=40, ignore_eos=True, logprobs=1, prompt_logprobs=0)
ENDLESS = SamplingParams(n=16, max_tokens=4000, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def engine(folder):
    with AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder, device="cpu", threads=1)) as it:
        yield it


async def everything(results):
    return [result async for result in results]


def test_results_grow_into_those_of_llm(engine, folder):
    async def main():
        streams = engine.generate("Hello", SCORED, "a"), engine.generate(HELLO, SCORED, "b")
        return await asyncio.gather(*map(everything, streams))

    with LLM(folder, device="cpu", threads=1) as llm:
        wanted = *llm.generate("Hello", SCORED), *llm.chat(HELLO, SCORED)
    for name, seen, whole in zip("ab", asyncio.run(main()), wanted, strict=True):
        last = seen[-1]
        assert last == replace(whole, request_id=name, metrics=last.metrics)
        assert [result.finished for result in seen] == [False] * (len(seen) - 1) + [True]
        for result in seen:
            for part, final in zip(result.outputs, last.outputs, strict=True):
                count = len(part.token_ids)
                assert final.text.startswith(part.text)
                assert part.token_ids == final.token_ids[:count]
                assert part.logprobs == final.logprobs[:count]
                assert part.finish_reason == ("length" if count == 40 else None)


def test_abort_ends_a_request_and_frees_its_id(engine):
    async def main():
        results = engine.generate("Go", ENDLESS, "a")
        first = await anext(results)
        with pytest.raises(WhimbrelError, match="'a' is still running"):
            await anext(engine.generate("Go", ENDLESS, "a"))
        await engine.abort(["absent", "a"])
        last = await anext(results)
        early = asyncio.create_task(everything(engine.generate("Go", ENDLESS, "a")))
        await asyncio.sleep(0)  # it is being tokenised
        await engine.abort("a")
        return first, last, (await early)[-1]

    first, *ends = asyncio.run(main())
    assert not first.finished and any(output.token_ids for output in first.outputs)
    assert {output.finish_reason for output in first.outputs} == {None}
    for end in ends:
        assert end.finished and {output.finish_reason for output in end.outputs} == {"abort"}
    assert not engine._engine.busy


def test_leaving_a_stream_cancels_its_request(engine):
    async def main():
        closed, cancelled = engine.generate("Go", ENDLESS), engine.generate("Go", ENDLESS)
        await anext(closed), await anext(cancelled)
        task = asyncio.create_task(everything(cancelled))
        await asyncio.sleep(0)
        task.cancel()
        await closed.aclose()
        await asyncio.wait([task])
        assert not engine._engine.busy

    asyncio.run(main())


def test_bad_input_and_a_shutdown_raise(folder):
    async def main():
        engine = AsyncLLM(folder, threads=1)
        with pytest.raises(WhimbrelError, match="999"):
            await anext(engine.generate([999], request_id="a"))
        await anext(results := engine.generate("Go", ENDLESS, "a"))
        engine.shutdown()
        with pytest.raises(WhimbrelError, match="closed"):
            await everything(results)

    asyncio.run(main())
