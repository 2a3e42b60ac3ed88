"""From the body of an OpenAI request to the replies that it asks for, or to the API's own error."""

import random
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lora_ffn.config.inference import SamplingOptions
from lora_ffn.config.serve import ServeConfig
from lora_ffn.data.rows.tools import read_tools
from lora_ffn.data.values import parse_json
from lora_ffn.errors import LoraFfnError, did_you_mean
from lora_ffn.generation.choose import Completion
from lora_ffn.serving.models import Served
from lora_ffn.serving.reply import Reply
from lora_ffn.terminal import printable, shortened

MAX_CHOICES = 128
_COLDEST = 1e-4  # dividing by less could overflow, which would end the whole batch
# Parameters that change nothing in a reply.
_IGNORED = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Parameters that are not implemented, with the value that asks for nothing.
_NEUTRAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("logprobs", "echo"), False),
    "logit_bias": {},
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "response_format": {"type": "text"},
}
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Tokens = Annotated[list[NonNegativeInt], Field(min_length=1)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.body = {
            "error": {"message": shortened(printable(message), 600), "type": kind, "param": param, "code": code}
        }


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Body):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class ReplyRequest(_Body):
    """What both kinds of request have. A sampling option that is None is the server's."""

    chat: ClassVar[bool]
    model: str
    max_tokens: PositiveInt | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(default=[])
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: int | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.1, le=10)

    def prompts(self, model: Served) -> list[list[int]]:
        raise NotImplementedError

    def callable_tools(self) -> list[dict[str, Any]] | None:
        return None

    def limit(self) -> int | None:
        return self.max_tokens

    def replies(self, model: Served, defaults: ServeConfig) -> list[Reply]:
        """`n` for each prompt."""
        try:
            prompts, tools = self.prompts(model), self.callable_tools()
        except LoraFfnError as error:
            raise ApiError(400, str(error), "messages" if self.chat else "prompt") from None
        sampling, seeds = self._sampling(defaults), random.Random(defaults.seed if self.seed is None else self.seed)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [
            Reply(
                model,
                Completion(tuple(prompt), self._room(model, prompt, defaults), sampling, seeds.getrandbits(64)),
                stops=stops,
                tools=tools,
                continues=not self.chat,
            )
            for prompt in prompts
            for _ in range(self.n)
        ]

    def _sampling(self, defaults: ServeConfig) -> SamplingOptions:
        given: dict[str, Any] = self.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True)
        given["seed"] = None
        if given.get("top_k", 1) < 1:
            given["top_k"] = None
        if given.get("top_p") == 0 or given.get("temperature", 1) < _COLDEST:
            given |= {"temperature": 0, "top_p": 1}
        return SamplingOptions.part_of(defaults, **given)

    def _room(self, model: Served, prompt: list[int], defaults: ServeConfig) -> int:
        if model.context and len(prompt) + (self.limit() or 1) > model.context:
            raise ApiError(
                400,
                f"This model's maximum context length is {model.context} tokens. The prompt has {len(prompt)}, and the "
                f"reply needs {self.limit() or 1}. Shorten the prompt, or lower max_tokens.",
                "messages" if self.chat else "prompt",
                "context_length_exceeded",
            )
        return self.limit() or min(defaults.max_new_tokens, model.context - len(prompt) if model.context else 2**31)


class ChatRequest(ReplyRequest):
    chat = True
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    tools: list[dict[str, Any]] = Field(default=[])
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True

    def prompts(self, model: Served) -> list[list[int]]:
        if (tools := self.callable_tools()) and not model.calls.openings:
            message = f"The chat template of {model.name} has no tool calls in a form that this server can read."
            raise ApiError(400, message, "tools", "unsupported_parameter")
        return [model.chat.prompt_ids(self.messages, tools)]

    def callable_tools(self) -> list[dict[str, Any]] | None:
        return read_tools(self.tools) if self.tool_choice == "auto" else None

    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class TextRequest(ReplyRequest):
    chat = False
    prompt: str | _Tokens | list[str] | list[_Tokens]

    def prompts(self, model: Served) -> list[list[int]]:
        several = isinstance(self.prompt, list) and not isinstance(next(iter(self.prompt), None), int)
        given: Any = self.prompt if several else [self.prompt]
        if len(given) * self.n > MAX_CHOICES:
            raise LoraFfnError(f"A request may ask for {MAX_CHOICES} replies. Send fewer prompts, or lower n.")
        prompts = [model.chat.raw_ids(prompt) if isinstance(prompt, str) else prompt for prompt in given]
        if not prompts or not all(prompts):
            raise LoraFfnError("The prompt is empty.")
        for prompt in prompts:
            model.chat.vocabulary.check(model.chat.tokenizer, prompt, subject="The prompt holds")
        return prompts


def parse_request[T: ReplyRequest](kind: type[T], body: bytes) -> T:
    try:
        values = parse_json(body.decode("utf-8-sig"))
    except (ValueError, LoraFfnError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    values = {name: value for name, value in values.items() if value is not None and name not in _IGNORED}
    for name, neutral in _NEUTRAL.items():
        if values.pop(name, neutral) != neutral:
            raise ApiError(400, f'"{name}" is not supported. Leave it out.', name, "unsupported_parameter")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = printable(str(next(iter(problem["loc"]), "")))[:100]
        if problem["type"] == "extra_forbidden" and name not in kind.model_fields:
            message = f'"{name}" is not supported.{did_you_mean(name, kind.model_fields)}'
            raise ApiError(400, message, name, "unknown_parameter") from None
        raise ApiError(400, f'"{name}": {problem["msg"]}.', name, "invalid_value") from None
