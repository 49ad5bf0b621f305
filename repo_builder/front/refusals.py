"""A request that fails, in the form that the API's clients read."""

from typing import Any

from starlette.responses import JSONResponse, Response

from repo_builder.errors import brief

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_MOST_REPEATED_BYTES = 128 << 20
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    """`param` names the field that is the cause."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = brief(message, 600)
        self.param = param and brief(param, 100)
        self.code = code

    def as_json(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error_type = _TYPES.get(self.status, usual_type)
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        content = self.as_json()
        if path.endswith("/rerank"):  # where Cohere's and Jina's clients look
            content |= {"message": self.message, "detail": self.message}
        return JSONResponse(content, self.status, _HEADERS.get(self.status))


def bad_field(name: str, problem: str) -> Refusal:
    """`problem` goes on from the field's name."""
    return Refusal(400, f"{name} {problem}", name)


def check_repeats(name: str, size: int, times: int) -> None:
    """Where one text goes to Triton many times, a small body could take a great deal of memory."""
    if times > 1 and size * times > _MOST_REPEATED_BYTES:
        problem = f"would have {size} bytes sent {times} times, and the limit is {_MOST_REPEATED_BYTES} in all."
        raise bad_field(name, f"{problem} Send less.")
