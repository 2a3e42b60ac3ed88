"""The `lora-ffn` command. Each subcommand is a module here, with its options in `Command` and a `run` function."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lora_ffn import __version__
from lora_ffn.errors import LoraFfnError, did_you_mean
from lora_ffn.terminal import printable_lines

COMMANDS = {
    "train": "Fine-tune a checkpoint by strategy.",
    "params": "Report each strategy's parameters and memory, without the weights.",
    "data": "Show which tokens of a data set would be learned.",
    "eval": "Score a run or a model on a data set.",
    "generate": "Answer a prompt, or a file of them.",
    "chat": "Talk to a run or a model.",
    "serve": "Answer OpenAI API requests with one or more runs.",
    "merge": "Write a standalone model with the adapter folded in.",
    "export": "Write a run for llama.cpp and Ollama, or for the hub.",
    "compare": "Measure which strategy your data needs.",
    "inspect": "Show what each layer's feed-forward block does on your data.",
}


class _NoticeFormatter(logging.Formatter):
    """Messages quote the user's data, whose terminal codes must not reach the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return f"usage: lora-ffn COMMAND [OPTIONS]\n\n{commands}\n\nlora-ffn COMMAND --help lists a command's options."


def _dispatch(words: Sequence[str]) -> None:
    name = words[0] if words else "--help"
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(__version__)
    elif name in COMMANDS:
        from lora_ffn.cli.flags import parse
        from lora_ffn.process import tune_process

        module = import_module(f"{__name__}.{name}")
        command = parse(module.Command, words[1:], f"lora-ffn {name}")
        tune_process()
        module.run(command)
    else:
        raise LoraFfnError(f'There is no command "{name}".{did_you_mean(name, COMMANDS)}\n\n{_usage()}')


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. Bad input ends in one message and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirected stream on Windows cannot hold W₁ otherwise
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    notices = logging.StreamHandler()
    notices.setFormatter(_NoticeFormatter())
    logging.getLogger("lora_ffn").addHandler(notices)
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (LoraFfnError, OSError) as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logging.getLogger("lora_ffn").removeHandler(notices)
