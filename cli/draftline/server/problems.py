"""Turns an error into an HTTP status and a body in the shape of the client's protocol."""

import re
from typing import Any

from draftline.errors import DeadEndError, DraftlineError, InputError, TooLongError, brief

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1", "connection": "close"},
}

# The engine's advice is for the command line.
_FOR_A_CLIENT = {
    "give one as an argument, with --file, or through a pipe": "send a message with some text",
    "raise --ctx-size": "start the server with a larger --ctx-size",
    "simplify it, or use --grammar": "simplify it",
    ", give another with --chat-template, or skip it with --raw": ", or serve with --chat-template",
    "give another, or try --raw": "give another",
}
_FLAG = re.compile(r"--(logit-bias|json-schema|grammar|reasoning-effort)\b")


class RefusedError(InputError):
    """`field` is the part of the request that is at fault."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code
        self.headers = _HEADERS.get(status, {})

    def for_openai(self) -> dict[str, Any]:
        kind = (
            "server_error" if self.status >= 500 else _OPENAI_TYPES.get(self.status, "invalid_request_error")
        )
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.message}


class _OverflowError(RefusedError):
    """A prompt that is too long. Agents shorten their history only if they see their protocol's own words."""

    def __init__(self, error: TooLongError, advice: str) -> None:
        super().__init__(400, advice, code="context_length_exceeded")
        self._tokens, self._size = error.tokens, error.context_size

    def for_openai(self) -> dict[str, Any]:
        words = f"This model's maximum context length is {self._size} tokens. {self.message}"
        return RefusedError(400, words, "messages", self.code).for_openai()

    def for_anthropic(self) -> dict[str, Any]:
        fix = self.message.partition(": ")[2].partition(",")[0].rstrip(".")
        words = f"prompt is too long: {self._tokens} tokens > {self._size - 1} maximum ({fix})"
        return RefusedError(400, words).for_anthropic()


def unsupported(field: str, instead: str = "leave it out") -> RefusedError:
    return RefusedError(
        400, f"{field[:200]} is not supported: {instead}.", field[:200], "unsupported_parameter"
    )


def stopping() -> RefusedError:
    return RefusedError(503, "The server is stopping: try again once it is back.")


def refusal_for(error: Exception) -> RefusedError:
    if isinstance(error, RefusedError):
        return error
    if not isinstance(error, DraftlineError):
        return RefusedError(500, f"draftline has a bug ({type(error).__name__}: {brief(error)}): report it.")
    message = str(error)
    for old, new in _FOR_A_CLIENT.items():
        message = message.replace(old, new)
    message = _FLAG.sub(lambda flag: flag[1].replace("-", "_"), message)
    if isinstance(error, TooLongError):
        return _OverflowError(error, message)
    return RefusedError(400 if isinstance(error, InputError | DeadEndError) else 503, message)
