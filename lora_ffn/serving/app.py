"""The routes of the OpenAI API, and who may call them."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from lora_ffn.config.serve import LOOPBACK, ServeConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.serving.models import Served
from lora_ffn.serving.reply import Reply
from lora_ffn.serving.requests import ApiError, ChatRequest, ReplyRequest, TextRequest, parse_request
from lora_ffn.serving.responses import Answer, Json
from lora_ffn.serving.scheduler import Scheduler

MAX_PENDING = 1024  # replies
_BODY_BYTES, _BYTES_A_TOKEN = 2**18, 32  # a body may have the first, and the second for each token of the context
_LONG_CONTEXT = 2**18  # for a model that states none


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}. The routes are /v1/models and /v1/[chat/]completions.")
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The client hung up.")
    if isinstance(error, ApiError):
        return error
    return ApiError(500, str(error) if isinstance(error, LoraFfnError) else "The server failed. See its log.")


async def _error_response(_: Request, error: Exception) -> Response:
    return _json((own := _api_error(error)).body, own.status)


class Api:
    def __init__(self, scheduler: Scheduler, models: dict[str, Served], config: ServeConfig) -> None:
        self.scheduler, self.models, self.config, self.started = scheduler, models, config, int(time.time())
        self.max_bytes = _BODY_BYTES + _BYTES_A_TOKEN * max(own.context or _LONG_CONTEXT for own in models.values())

    def app(self) -> Starlette:
        routes = [
            Route("/v1/models", self._list),
            Route("/v1/models/{name:path}", self._describe),
            Route("/v1/chat/completions", partial(self._answer, ChatRequest), methods=["POST"]),
            Route("/v1/completions", partial(self._answer, TextRequest), methods=["POST"]),
        ]
        handled = (ApiError, HTTPException, ClientDisconnect, Exception)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _error_response))

    def _authorize(self, request: Request) -> None:
        """Without a key, a web page must not reach the server through its visitor's browser."""
        if key := self.config.api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), key.encode()):
                raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
            return
        host = f"//{request.headers.get('host', LOOPBACK)}"
        try:
            names = {urlsplit(url).hostname for url in (host, request.headers.get("origin", host))}
        except ValueError:
            names = {None}
        if not names <= {LOOPBACK, "localhost"}:
            raise ApiError(403, "Without an API key, this server answers only requests to and from localhost.")

    def _model(self, name: str) -> Served:
        if name not in self.models:
            message = f'There is no model "{name[:100]}". Choose from: {", ".join(self.models)}.'
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name]

    def _card(self, name: str) -> Json:
        return {"id": self._model(name).name, "object": "model", "created": self.started, "owned_by": "lora_ffn"}

    async def _list(self, request: Request) -> Response:
        self._authorize(request)
        return _json({"object": "list", "data": list(map(self._card, self.models))})

    async def _describe(self, request: Request) -> Response:
        self._authorize(request)
        return _json(self._card(request.path_params["name"]))

    async def _body(self, request: Request) -> bytes:
        """Starlette's own limit answers in plain text, and not with the API's error."""
        body, stated = bytearray(), int(request.headers.get("content-length", 0))
        if stated <= self.max_bytes:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self.max_bytes:
                    break
        if max(stated, len(body)) > self.max_bytes:
            raise ApiError(413, f"The request has more than {self.max_bytes} bytes.", code="request_too_large")
        return bytes(body)

    def _prepare(self, kind: type[ReplyRequest], body: bytes) -> Answer:
        asked = parse_request(kind, body)
        return Answer(asked, asked.replies(self._model(asked.model), self.config))

    async def _answer(self, kind: type[ReplyRequest], request: Request) -> Response:
        self._authorize(request)
        answer = await run_in_threadpool(self._prepare, kind, await self._body(request))
        if self.scheduler.pending + len(answer.replies) > MAX_PENDING:
            raise ApiError(429, "Too many replies are waiting. Try again later.", code="rate_limit_exceeded")
        if answer.request.stream:
            headers = {"cache-control": "no-cache"}
            return StreamingResponse(self._stream(request, answer), media_type="text/event-stream", headers=headers)
        with self._submitted(request, answer.replies, pieces=False) as events:
            for _ in answer.replies:
                if isinstance(event := (await events.get())[1], Exception):
                    raise _api_error(event)
        return _json(answer.whole())

    async def _stream(self, request: Request, answer: Answer) -> AsyncIterator[str]:
        with self._submitted(request, answer.replies, pieces=True) as events:
            yield _lines(answer.opening())
            unfinished = len(answer.replies)
            while unfinished:
                index, event = await events.get()
                if isinstance(event, Exception):
                    yield _lines([_api_error(event).body])
                    return
                unfinished -= event is None
                yield _lines(answer.ending(index) if event is None else [answer.piece(index, event)])
        yield _lines(answer.closing()) + "data: [DONE]\n\n"

    @contextmanager
    def _submitted(self, request: Request, replies: list[Reply], pieces: bool) -> Iterator[asyncio.Queue[Any]]:
        """A queue of what each reply sends, with its index. They are given up once the client hangs up."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def send(index: int, event: Any) -> None:
            if not replies[index].abandoned and (pieces or not isinstance(event, str)):
                loop.call_soon_threadsafe(events.put_nowait, (index, event))

        def abandon() -> None:
            for reply in replies:
                reply.abandoned = True

        async def watch() -> None:
            await request.receive()  # after the body, the only message is the disconnect
            abandon()
            events.put_nowait((0, ClientDisconnect()))

        watcher = loop.create_task(watch())
        for index, reply in enumerate(replies):
            reply.send = partial(send, index)
            self.scheduler.submit(reply)
        try:
            yield events
        finally:
            abandon()
            watcher.cancel()


def _lines(chunks: list[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
