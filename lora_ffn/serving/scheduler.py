"""Write the replies of all clients, in one thread. Each run has its running batch, and runs take turns."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import Any

from lora_ffn.adapters.attach import switched
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.choose import Completion
from lora_ffn.generation.sampler import PASS_TOKENS, DoesNotFit, Sampler
from lora_ffn.serving.models import Served
from lora_ffn.serving.reply import Reply

TURN_SECONDS = 0.25  # long beside a change of adapters, and short for whoever reads a stream
_IDLE_SECONDS = 0.1  # between looks at `stopped`

log = logging.getLogger(__name__)


class Scheduler:
    """Any thread may `submit` and set `stopped`. One calls `run`."""

    def __init__(self, model: Any, served: Iterable[Served], rows: int | None) -> None:
        self.model, self.rows, self.stopped = model, rows, False
        self._inbox: SimpleQueue[Reply] = SimpleQueue()
        self._replies: dict[Served, dict[Completion, Reply]] = {own: {} for own in served}
        self._samplers = {own: self._new_sampler(own) for own in self._replies}

    @property
    def pending(self) -> int:
        """How many replies are running or waiting."""
        return self._inbox.qsize() + sum(map(len, self._replies.values()))

    def submit(self, reply: Reply) -> None:
        self._inbox.put(reply)

    def run(self) -> None:
        active = None
        with ExitStack() as adapter:
            while not self.stopped:
                self._receive(wait=not self.pending)
                for served in filter(self._replies.get, self._replies):
                    if served is not active:
                        adapter.close()
                        adapter.enter_context(switched(self.model, served.adapter))
                        active = served
                    end = time.monotonic() + TURN_SECONDS
                    while self._replies[served] and time.monotonic() < end and not self.stopped:
                        self._step(served)
                        self._receive(wait=False)

    def fail_all(self, error: Exception) -> None:
        """For after `run`."""
        self._receive(wait=False)
        for served, replies in self._replies.items():
            self._fail(served, list(replies), error)

    def _new_sampler(self, served: Served) -> Sampler:
        sampler = Sampler(self.model, served.chat.stop_ids, rows=self.rows, online=True)
        sampler.memory = sampler.memory and sampler.memory // len(self._replies)
        return sampler

    def _receive(self, wait: bool) -> None:
        while True:
            try:
                reply = self._inbox.get(wait, _IDLE_SECONDS)
            except Empty:
                break
            self._replies[reply.model][reply.completion], wait = reply, False
            self._samplers[reply.model].add(reply.completion)
        for served, replies in self._replies.items():
            for completion in [completion for completion, reply in replies.items() if reply.abandoned]:
                self._samplers[served].drop(completion)
                del replies[completion]

    def _step(self, served: Served) -> None:
        sampler, replies = self._samplers[served], self._replies[served]
        try:
            for completion in sampler.step():
                del replies[completion]
        except DoesNotFit as error:
            self._fail(served, [error.completion], error)
        except Exception as error:  # the server outlives it, but nothing in this run's cache can be trusted
            log.error("%s could not answer: %s", served.name, error, exc_info=not isinstance(error, LoraFfnError))
            self._fail(served, list(replies), error)
            self._samplers[served] = self._new_sampler(served)
        if not replies and sampler.pass_tokens < PASS_TOKENS:  # the requests that ran out of memory have gone
            self._samplers[served] = self._new_sampler(served)

    def _fail(self, served: Served, completions: list[Completion], error: Exception) -> None:
        for completion in completions:
            self._samplers[served].drop(completion)
            if not (reply := self._replies[served].pop(completion)).finish_reason:
                reply.send(error)
