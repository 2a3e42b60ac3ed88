"""Run the manual's shell and Python blocks in a scratch folder, as a reader would.

python docs/check.py [--update] [--only real|tiny] [PAGE ...]

The walk-through, and every block whose output is shown, runs on the real SmolLM2-135M-Instruct. It needs curl.
The other blocks get a tiny random model under that name, and generated rows.
docs/contributing.md explains the comments that may stand above a block.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WALKTHROUGH = ROOT / "docs/walkthrough.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MEASUREMENTS = {"performance.md", "optimizer.md"}  # their commands need public data sets, and hours
NEEDS = {"gpu", "hub", "program", "install", "time"}
INTERPRETERS = {"bash": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
INTERPRETERS["sh"] = INTERPRETERS["bash"]
FENCE = re.compile(r"^(?:<!-- (?P<marker>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S)
PROGRESS = re.compile(r"^step \d+/.*\n(?=step )", re.M)  # of a run's progress lines, only the last is shown
ENV = os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "110", "NO_COLOR": "1", "no_proxy": "127.0.0.1"}


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str
    marker: str
    output: tuple[int, int] | None
    """Where the page shows what the block prints."""
    real: bool
    """It runs on the pretrained model."""

    def __str__(self) -> str:
        return f"{self.page.name}:{self.line}"

    @property
    def command(self) -> list[str]:
        return [*INTERPRETERS[self.language], self.code]


def blocks(page: Path) -> Iterator[Block]:
    text = page.read_text(encoding="utf-8")
    fences = list(FENCE.finditer(text))
    outputs = {i - 1: fence.span("code") for i, fence in enumerate(fences) if fence["marker"] == "output"}
    for i, fence in enumerate(fences):
        if fence["language"] in INTERPRETERS:
            line, marker = text.count("\n", 0, fence.start("code")), fence["marker"] or ""
            real = page == WALKTHROUGH or i in outputs or (marker.startswith("serves: ") and i + 1 in outputs)
            yield Block(page, line, fence["language"], fence["code"], marker, outputs.get(i), real)


def write_stand_ins(folder: Path) -> None:
    """The model, the files and the run that the pages take for granted. A folder wins over a hub name."""
    sys.path.insert(0, str(ROOT))
    import lora_ffn
    from tests.tiny import tiny_model, tiny_tokenizer

    model = folder / lora_ffn.TrainConfig().model
    tiny_model(max_position_embeddings=2048).save_pretrained(model)
    tiny_tokenizer().save_pretrained(model)
    for name, guests in {"train.jsonl": range(80), "test.jsonl": range(80, 88)}.items():
        rows = [{"prompt": f"A table for {n}.", "completion": {"guests": n}} for n in guests]
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    data, output = folder / "train.jsonl", folder / "runs/bookings"
    lora_ffn.finetune(model=model, data=data, output=output, max_steps=2, samples=0, quiet=True)


@contextmanager
def serving(block: Block, folder: Path, port: int) -> Iterator[None]:
    socket.create_server(("127.0.0.1", port)).close()  # raises if the port is another program's
    server = subprocess.Popen(block.command, cwd=folder, env=ENV, start_new_session=True)
    try:
        while True:
            if server.poll() is not None:
                sys.exit(f"{block}: the server ended before it listened on port {port}.")
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(1)
        yield
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def run_page(page: Path, real: bool, folder: Path, update: bool) -> int:
    """Run the page's blocks for the real model, or else the others. Returns how many failed."""
    failures, printed = 0, {}
    with ExitStack() as servers:
        for block in (block for block in blocks(page) if block.real == real):
            if block.marker.startswith("needs: "):
                print(f"{block} skipped, {block.marker}", flush=True)
            elif block.marker.startswith("serves: "):
                servers.enter_context(serving(block, folder, int(block.marker.removeprefix("serves: "))))
            else:
                done = subprocess.run(block.command, cwd=folder, env=ENV, input="", capture_output=True, text=True)
                print(f"{block} FAILED\n{done.stdout}{done.stderr}" if done.returncode else f"{block} ok", flush=True)
                failures += done.returncode != 0
                if block.output and not done.returncode:
                    lines = PROGRESS.sub("", done.stdout).replace(f"{folder}{os.sep}", "").strip("\n").splitlines()
                    printed[block.output] = "".join(line.rstrip() + "\n" for line in lines)
    if update and printed:
        text = page.read_text(encoding="utf-8")
        for (start, end), output in reversed(printed.items()):
            text = text[:start] + output + text[end:]
        page.write_text(text, encoding="utf-8")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=lambda name: Path(name).resolve(), help="by default all")
    parser.add_argument("--update", action="store_true", help="rewrite the output blocks from what was printed")
    parser.add_argument("--only", choices=["real", "tiny"], help="run only the blocks for this model")
    args = parser.parse_args()
    pages = args.pages or [page for page in PAGES if page.name not in MEASUREMENTS]
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        ENV["LORA_FFN_CACHE"] = os.environ["LORA_FFN_CACHE"] = str(scratch / "cache")
        if args.only != "tiny":
            shutil.copytree(ROOT / "recipes", scratch / "real/recipes")
            for page in dict.fromkeys([WALKTHROUGH, *pages]):  # the others use the walk-through's files
                failures += run_page(page, True, scratch / "real", args.update)
        if args.only != "real":
            write_stand_ins(scratch / "tiny")
            shutil.copytree(ROOT / "recipes", scratch / "tiny/recipes")
            for page in pages:
                failures += run_page(page, False, shutil.copytree(scratch / "tiny", scratch / page.stem), update=False)
    sys.exit(f"{failures} failed." if failures else 0)


if __name__ == "__main__":
    main()
