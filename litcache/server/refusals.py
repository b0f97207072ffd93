"""Errors, in the shapes that OpenAI and Anthropic give them."""

from typing import Any

from litcache.errors import DeviceMemoryError, LitCacheError, OptionError, PromptTooLongError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 500: "api_error", 503: "overloaded_error"}
_TOO_LONG = "context_length_exceeded"


class Refusal(Exception):
    """An error that is sent to the client. `param` names the field of the body that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        """Makes a refusal of any error. If the client did not cause it, only its type is told."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, PromptTooLongError):
            return cls(str(error), code=_TOO_LONG)
        if isinstance(error, DeviceMemoryError):
            return cls(str(error), status=503, code="out_of_memory")
        if isinstance(error, OptionError):
            return cls(str(error), error.option)
        if isinstance(error, LitCacheError):
            return cls(str(error))
        return cls(f"The server failed ({type(error).__name__}).", status=500)

    @classmethod
    def unsupported(cls, param: str, remedy: str = "Leave it out.") -> "Refusal":
        return cls(f"{param} is not supported as given. {remedy}", param, code="unsupported_parameter")

    @property
    def for_openai(self) -> dict[str, Any]:
        error_type = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    @property
    def for_anthropic(self) -> dict[str, Any]:
        # On these words, Claude Code compacts its conversation.
        message = f"prompt is too long. {self}" if self.code == _TOO_LONG else str(self)
        error_type = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": message}}

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 429:
            return {"Retry-After": "1"}
        if self.status == 408:  # the rest of the body is not waited for
            return {"Connection": "close"}
        return {}
