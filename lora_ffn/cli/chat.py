"""`lora-ffn chat`"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress

from lora_ffn.config.inference import ChatConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.terminal import without_codes


class Command(ChatConfig):
    """Talk to a run or a model. /clear starts a new conversation, Ctrl-C stops a reply, and /exit leaves."""

    as_json: bool = False
    """Print a line of JSON for each prompt instead of streaming."""


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing and history)
        print("/clear starts a new conversation, Ctrl-C stops a reply, /exit leaves.")
    with suppress(EOFError):
        while (line := input("\n> " if interactive else "")).strip() != "/exit":
            if line.strip():
                yield line


def run(command: Command) -> None:
    from lora_ffn.generation.generate import stream_reply
    from lora_ffn.loading.target import load

    loaded = load(command)
    interactive = sys.stdin.isatty() and not command.as_json

    def show(text: str) -> None:
        if not command.as_json:
            print(without_codes(text), end="", flush=True)

    history: list[dict[str, str]] = []
    for line in _lines(interactive):
        if line.strip() == "/clear":
            history = []
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            reply = stream_reply(loaded, asked, command, show)
        except (KeyboardInterrupt, LoraFfnError) as error:
            if not interactive:
                raise
            problem = without_codes(str(error)) or "Stopped."
            print(f"\n{problem} That turn is forgotten; /clear forgets them all.", file=sys.stderr)
            continue
        history = [*asked, {"role": "assistant", "content": reply}]
        print(json.dumps({"prompt": line, "completion": reply}) if command.as_json else "", flush=True)
