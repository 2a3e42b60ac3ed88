"""One reply as text, while its tokens arrive."""

from collections.abc import Callable, Sequence
from typing import Any

from lora_ffn.generation.answers import Call
from lora_ffn.generation.choose import Completion
from lora_ffn.generation.decode import reply_text
from lora_ffn.serving.models import Served

_LEAD = 4  # tokens of a plain prompt that are decoded with its continuation, which so keeps its first space


class Reply:
    """The scheduler's thread writes it. `send` gets each piece of text, and then None or the error that ended it."""

    def __init__(
        self,
        model: Served,
        completion: Completion,
        *,
        stops: Sequence[str] = (),
        tools: list[dict[str, Any]] | None = None,
        continues: bool = False,
    ) -> None:
        self.model, self.completion, self.stops, self.tools = model, completion, list(stops), tools
        self.send: Callable[[str | Exception | None], Any] = lambda _: None
        self.abandoned = False
        """Set by any thread, once nobody waits for it."""
        self.text, self.finish_reason = "", ""
        self.calls: list[Call] = []
        self._held_from = [*self.stops, *(model.calls.openings if tools else ())]
        self._window = list(completion.prompt[-_LEAD:]) if continues else []
        self._decoded, self._sent, self._met_stop = len(self._window), 0, False
        completion.on_token = self._take

    def _take(self, token: int) -> None:
        completion = self.completion
        if not completion.stopped:
            self._window.append(token)
        self._decode(completion.finished)
        if self._met_stop or self.abandoned:
            completion.limit = len(completion.tokens)
        if completion.finished:
            self._finish()
        else:
            self._send_until(self._certain())

    def _decode(self, last: bool) -> None:
        """New tokens are decoded after the ones before them, and only once they end in a whole character."""
        tokenizer = self.model.chat.tokenizer
        before, text = reply_text(tokenizer, self._window[: self._decoded]), reply_text(tokenizer, self._window)
        if last or (len(text) > len(before) and not text.endswith("\ufffd")):
            self.text += text[len(before) :]
            self._window = self._window[self._decoded :]
            self._decoded = len(self._window)
            if found := [at for stop in self.stops if (at := self.text.find(stop, self._sent)) >= 0]:
                self.text, self._met_stop = self.text[: min(found)], True

    def _certain(self) -> int:
        """Where the text begins that may yet turn out to be a stop string or a call."""
        text = self.text
        starts = (
            at
            for at in range(self._sent, len(text))
            if any(text.startswith(held[: len(text) - at], at) for held in self._held_from)
        )
        end = next(starts, len(text))
        return len(text[:end].rstrip()) if self.tools else end

    def _send_until(self, end: int) -> None:
        if end > self._sent:
            self.send(self.text[self._sent : end])
            self._sent = end

    def _finish(self) -> None:
        whole = self.completion.stopped or self._met_stop
        if self.tools and whole:
            self.text, self.calls = self.model.calls.split(self.text, self.tools)
        self.finish_reason = "tool_calls" if self.calls else "stop" if whole else "length"
        self._send_until(len(self.text))
        self.send(None)
