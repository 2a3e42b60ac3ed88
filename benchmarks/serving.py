"""Time `lora-ffn serve` against `transformers serve` on the merged model, with one client and with many.

python benchmarks/serving.py RUN --data test.jsonl
python benchmarks/serving.py RUN --data test.jsonl --memory 1000 --max-tokens 8

The servers run one after another on 127.0.0.1, and get the same greedy requests from the openai client.
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import openai
import psutil

import lora_ffn
from lora_ffn.config.data import DataOptions
from lora_ffn.config.inference import TargetOptions
from lora_ffn.data.conversation import with_system
from lora_ffn.data.prepare import read_conversations
from lora_ffn.loading.target import find_target

_SMALL_PAGES = "--continuous-batching --cb-block-size 32 --cb-num-blocks 256 --cb-max-batch-tokens 256"
PEERS = [_SMALL_PAGES, f"{_SMALL_PAGES} --attn-implementation eager", "--continuous-batching"]
START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    client: openai.OpenAI
    model: str
    process: psutil.Process

    def ask(self, chats: list[Any], clients: int, max_tokens: int) -> tuple[list[str], float]:
        """The replies, and their tokens a second. A client sends its next request when it has its answer."""

        def one(messages: Any) -> Any:
            create = self.client.chat.completions.create
            return create(model=self.model, messages=messages, temperature=0, max_tokens=max_tokens)

        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            answers = list(pool.map(one, chats))
        rate = sum(answer.usage.completion_tokens for answer in answers) / (time.perf_counter() - start)
        return [answer.choices[0].message.content for answer in answers], rate


@contextmanager
def started(command: list[str], model: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)]
    process = psutil.Popen(command, stdout=sys.stderr, env=os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"})
    try:
        for _ in range(5 * START_SECONDS):
            if process.poll() is not None:
                raise subprocess.CalledProcessError(process.returncode, command)
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        yield Server(openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct), model, process)
    finally:
        with suppress(psutil.NoSuchProcess):
            for own in [*process.children(recursive=True), process]:
                own.kill()
        process.wait()


def distinct_chats(run: str, data: str) -> list[Any]:
    """With the run's system prompt, which the merged model does not know."""
    options = find_target(TargetOptions(target=run)).format
    rows = read_conversations(DataOptions(data=[data], **options.model_dump()))
    return list({json.dumps(row.prompt): with_system(row.prompt, options.system) for row in rows}.values())


def speeds(server: Server, chats: list[Any], args: argparse.Namespace) -> tuple[dict[str, float], list[str]]:
    """No prompt is sent twice, so a cache can save only what different prompts share."""
    warm_up, alone, together = chats[:2], chats[2 : 2 + args.alone], chats[2 + args.alone :]
    server.ask(warm_up, 2, 8)
    first, one = server.ask(alone, 1, args.max_tokens)
    second, many = server.ask(together, args.clients, args.max_tokens)
    return {"one_client": round(one, 1), "many_clients": round(many, 1)}, first + second


def memory(server: Server, chats: list[Any], args: argparse.Namespace) -> Iterator[int]:
    """Resident MiB after each tenth of the requests."""
    for part in batched(islice(cycle(chats), args.memory), max(1, args.memory // 10)):
        server.ask(list(part), args.clients, args.max_tokens)
        yield server.process.memory_info().rss >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run folder; its columns and system prompt apply")
    parser.add_argument("--data", required=True)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=48, help="from the many clients together")
    parser.add_argument("--alone", type=int, default=4, help="requests from the one client")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--dtype", default="float32", help="replies are only sure to be equal in float32")
    parser.add_argument("--peer", action="append", help="flags for transformers serve, as --peer='...'. May repeat")
    parser.add_argument("--repeats", type=int, default=1, help="rounds of all the servers in turn")
    parser.add_argument("--memory", type=int, help="instead, watch lora-ffn's memory over this many requests")
    args = parser.parse_args()

    chats = distinct_chats(args.run, args.data)
    ours = ["lora_ffn", "serve", args.run, "--names", "run", "--dtype", args.dtype]
    if args.memory:
        with started(ours, "run") as server:
            print(json.dumps({"resident_mib": list(memory(server, chats, args))}))
        return
    if len(chats) < (needed := 2 + args.alone + args.requests):
        sys.exit(f"error: {args.data} has {len(chats)} distinct prompts, and these options need {needed}.")
    with tempfile.TemporaryDirectory() as scratch:
        merged = str(lora_ffn.merge(args.run, Path(scratch, "merged")).output)
        servers = {"lora-ffn serve": (ours, "run")}
        for flags in args.peer or PEERS:
            theirs = ["transformers.cli.transformers", "serve", merged, "--dtype", args.dtype, *shlex.split(flags)]
            servers[f"transformers serve {flags}"] = theirs, merged
        first: list[str] = []
        for name in [*servers] * args.repeats:
            with started(*servers[name]) as server:
                rates, replies = speeds(server, chats[:needed], args)
            first = first or replies
            equal = f"{sum(a == b for a, b in zip(first, replies, strict=True))} of {len(first)}"
            print(json.dumps({"server": name, **rates, "equal_replies": equal}), flush=True)


if __name__ == "__main__":
    main()
