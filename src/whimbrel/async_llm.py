"""The Python interface for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend import changing
from whimbrel.frontend.adapters import LoraLike
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.results import RequestOutput, ResultBuilder
from whimbrel.llm import BaseLLM, Messages, PromptLike


class AsyncEngineArgs(SimpleNamespace):
    """The arguments of `LLM`, as attributes. They are checked when the model is loaded."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        super().__init__(model=model, **flags)


@dataclass
class _OpenRequest:
    handle: Handle | None = None  # once it is tokenised and submitted
    is_aborted: bool = False


class AsyncLLM(BaseLLM):
    """A model loaded in this process, whose requests are async generators.

    It takes the arguments of `LLM`, and blocks until the model has loaded.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        super().__init__(model, **flags)
        self._open: dict[str, _OpenRequest] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptLike | Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoraLike = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the result so far for one prompt or conversation, whenever it has grown.

        The last is `finished`. Closing the generator, or cancelling its task, ends the request.
        """
        request_id = os.urandom(12).hex() if request_id is None else request_id
        if request_id in self._open:
            raise RequestError(f"the request {request_id!r:.80} is still running", "request_id")
        request = self._open[request_id] = _OpenRequest()
        try:
            job = await asyncio.to_thread(self._prepare_one, prompt, sampling_params, lora_request)
            builder = ResultBuilder(self._frontend.processor, job.choices, job.arrival, request_id)
            with self._frontend.submit(job) as request.handle:
                if request.is_aborted:
                    request.handle.cancel()
                async for deltas in request.handle:
                    if deltas and job.open and not request.is_aborted:
                        yield builder.build(finished=False)
        finally:
            del self._open[request_id]
        yield builder.build()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End one request or several, with the finish reason `abort`. Unknown ids are ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if request := self._open.get(each):
                request.is_aborted = True
                if request.handle:
                    request.handle.cancel()

    async def update_weights(self, source: changing.WeightSource) -> None:
        """This and the next four are as in `LLM`."""
        await asyncio.to_thread(self._changer.update, source)

    async def sleep(self, level: int = 1) -> None:
        await asyncio.to_thread(self._changer.make, changing.sleep_at(level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self._changer.make, changing.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self._client.status.is_sleeping

    async def reset_prefix_cache(self) -> bool:
        self._frontend.reset_prefix_cache()
        return True

    def shutdown(self) -> None:
        """Close it, under vLLM's name. Requests that are still open raise."""
        self.close()
