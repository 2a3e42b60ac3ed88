"""Replies in the API's form: whole, or as the chunks of a stream."""

import json
import secrets
import time
from typing import Any

from lora_ffn.serving.reply import Reply
from lora_ffn.serving.requests import ChatRequest, ReplyRequest

Json = dict[str, Any]


class Answer:
    """To one request. Its choices are its replies, in order."""

    def __init__(self, request: ReplyRequest, replies: list[Reply]) -> None:
        self.request, self.replies = request, replies
        self._head = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if request.chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }
        self._chunk_head = self._head | ({"object": "chat.completion.chunk"} if request.chat else {})

    def whole(self) -> Json:
        choices = []
        for index, reply in enumerate(self.replies):
            message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
            if calls := self._calls(reply):
                message |= {"content": reply.text or None, "tool_calls": calls}
            content = {"message": message} if self.request.chat else {"text": reply.text}
            choices.append(_choice(index, content, reply.finish_reason))
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        indices = range(len(self.replies)) if self.request.chat else ()
        return [self._chunk(index, {"role": "assistant", "content": ""}) for index in indices]

    def piece(self, index: int, text: str) -> Json:
        return self._chunk(index, {"content": text})

    def ending(self, index: int) -> list[Json]:
        reply = self.replies[index]
        calls = [{"tool_calls": [call | {"index": number}]} for number, call in enumerate(self._calls(reply))]
        return [*(self._chunk(index, call) for call in calls), self._chunk(index, {}, reply.finish_reason)]

    def closing(self) -> list[Json]:
        wanted = self.request.stream_options.include_usage
        return [self._chunk_head | {"choices": [], "usage": self._usage()}] if wanted else []

    def _chunk(self, index: int, delta: Json, finish_reason: str | None = None) -> Json:
        content = {"delta": delta} if self.request.chat else {"text": delta.get("content", "")}
        return self._chunk_head | {"choices": [_choice(index, content, finish_reason)]}

    def _calls(self, reply: Reply) -> list[Json]:
        several = isinstance(self.request, ChatRequest) and self.request.parallel_tool_calls
        return [
            {
                "id": secrets.token_hex(5)[:9],  # Mistral's templates take only nine letters or digits
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for name, arguments in reply.calls[: None if several else 1]
        ]

    def _usage(self) -> Json:
        read = sum(len(reply.completion.prompt) for reply in self.replies[:: self.request.n])
        written = sum(len(reply.completion.tokens) for reply in self.replies)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _choice(index: int, content: Json, finish_reason: str | None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
