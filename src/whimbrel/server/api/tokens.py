"""The routes that only tokenise."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from whimbrel.core.errors import ContextExceeded, RequestError
from whimbrel.server.api.fields import MessageList, Tools
from whimbrel.server.api.messages_request import MessagesBody
from whimbrel.server.body import Body
from whimbrel.server.service import Service
from whimbrel.text.chat import Chat, Json


class TokenizeBody(Body, kw_only=True):
    neutral: ClassVar[Mapping[str, Any]] = {"return_token_strs": False}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: MessageList | None = None
    tools: Tools | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Annotated[int, Meta(ge=0)]]


def tokenize(service: Service, body: TokenizeBody) -> Json:
    processor, limit = service.processor, service.counting_limit
    if body.prompt is not None and body.messages is None:
        tokens = processor.prompt(
            body.prompt, limit, special=body.add_special_tokens is not False
        ).tokens
    elif body.messages is not None and body.prompt is None:
        if body.add_special_tokens:
            message = "add_special_tokens is for a prompt: a chat template writes its own"
            raise RequestError(message, "add_special_tokens")
        chat = Chat(
            messages=body.messages,
            tools=body.tools or (),
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            variables=body.chat_template_kwargs or {},
        )
        tokens = processor.chat(chat, limit).tokens
    else:
        raise RequestError("give either prompt or messages", "prompt")
    count = _counted(service, tokens, "messages" if body.messages else "prompt")
    return {"count": count, "max_model_len": service.engine.limits.context, "tokens": tokens}


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    _counted(service, body.tokens, "tokens")
    size = service.engine.limits.vocab_size
    if (largest := max(body.tokens, default=0)) >= size:
        message = f"token id {largest!s:.40} in tokens is outside the vocabulary of {size}"
        raise RequestError(message, "tokens")
    return {"prompt": service.processor.tokenizer.decode(body.tokens)}


def count_tokens(service: Service, body: MessagesBody) -> Json:
    tokens = service.processor.chat(body.chat(), service.counting_limit).tokens
    return {"input_tokens": _counted(service, tokens, "messages")}


def _counted(service: Service, tokens: list[int], field: str) -> int:
    if (count := len(tokens)) > (limit := service.counting_limit):
        raise ContextExceeded(
            f"there are {count} tokens; the limit is {limit}", field, limit, count
        )
    return count


ROUTES: dict[str, tuple[type[Body], Callable[[Service, Any], Json]]] = {
    "/tokenize": (TokenizeBody, tokenize),
    "/detokenize": (DetokenizeBody, detokenize),
    "/v1/messages/count_tokens": (MessagesBody, count_tokens),
}
