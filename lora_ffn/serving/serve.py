"""Listen for requests in one thread, and write the replies in the caller's."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvicorn

from lora_ffn.config.serve import KEY_VARIABLE, LOOPBACK, ServeConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.serving.app import Api
from lora_ffn.serving.models import open_models
from lora_ffn.serving.requests import ApiError
from lora_ffn.serving.scheduler import Scheduler
from lora_ffn.signals import unwinding_on_sigterm


@dataclass(frozen=True)
class Server:
    url: str
    """An OpenAI client's `base_url`."""
    models: list[str]
    scheduler: Scheduler = field(repr=False)

    def stop(self) -> None:
        """Make `serve` return. Any thread may call it."""
        self.scheduler.stopped = True


def serve(
    target: str | Path | ServeConfig, *others: str | Path, ready: Callable[[Server], Any] = print, **options: Any
) -> None:
    """Answer OpenAI API requests until interrupted or stopped. `options` are the fields of `ServeConfig`.

    `ready` is called once requests can come.
    """
    config, _ = resolve_args(ServeConfig, target, options | ({"others": list(others)} if others else {}))
    config = config.replace(api_key=(config.api_key or os.environ.get(KEY_VARIABLE, "")).strip())
    if config.host != LOOPBACK and not config.api_key:
        raise LoraFfnError(f"--host {config.host} needs an API key. Set {KEY_VARIABLE}, or pass --api-key.")
    with _listening(config):
        family, kind, protocol, _, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
    with unwinding_on_sigterm(), socket.socket(family, kind, protocol) as listener:
        with _listening(config):  # a port that is taken shows before the weights load
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            listener.bind(address)
        model, served = open_models(config)
        scheduler = Scheduler(model, served.values(), config.batch_size)
        app = Api(scheduler, served, config).app()
        web = uvicorn.Server(
            uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1)
        )
        with _listening(config):
            listener.listen(web.config.backlog)
        host = f"[{config.host}]" if ":" in config.host else config.host
        server = Server(f"http://{host}:{listener.getsockname()[1]}/v1", list(served), scheduler)
        thread = threading.Thread(target=web.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            ready(server)
            scheduler.run()
        finally:
            scheduler.fail_all(ApiError(503, "The server is shutting down."))
            web.should_exit = True
            thread.join()


@contextmanager
def _listening(config: ServeConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LoraFfnError(
            f"Cannot listen on {config.host}, port {config.port}: {reason}. Choose another --host or --port."
        ) from None
