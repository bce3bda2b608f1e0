"""Maps exceptions to HTTP statuses, and to the error body of the API that was called."""

import logging

from whimbrel.core.errors import (
    ContextExceeded,
    EngineStopped,
    GenerationError,
    Overloaded,
    RequestError,
    WhimbrelError,
)
from whimbrel.text.chat import Json

logger = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, EngineStopped):
            return cls(503, str(error))
        if isinstance(error, Overloaded):
            return cls(429, str(error))
        if isinstance(error, GenerationError):
            return cls(500, str(error))
        if not isinstance(error, WhimbrelError):
            logger.error("a request failed", exc_info=error)
            return cls(500, "the server failed on this request; its log has the cause")
        field = error.field if isinstance(error, RequestError) else None
        # Agents shorten their history when they see this code.
        code = "context_length_exceeded" if isinstance(error, ContextExceeded) else None
        return cls(400, str(error), field, code)

    def shaped_for(self, path: str) -> Json:
        if path.startswith("/api/"):
            return {"error": self.message}
        detail = {"type": _TYPES.get(self.status, "invalid_request_error"), "message": self.message}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": detail}
        return {"error": detail | {"param": self.field, "code": self.code}}
