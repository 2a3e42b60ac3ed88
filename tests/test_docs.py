"""What can be checked in the manual without running it. docs/check.py runs it."""

import ast
import inspect
import pkgutil
import re
import shlex
from importlib import import_module

import pytest

import lora_ffn
from docs.check import FENCE, NEEDS, PAGES, ROOT, blocks
from lora_ffn.cli import COMMANDS
from lora_ffn.cli.flags import parse
from lora_ffn.config.base import flag

RECIPES = {"recipes/finetune.py": "train", "recipes/compare.py": "compare"}
OPTIONS = {name: import_module(f"lora_ffn.cli.{name}").Command for name in COMMANDS}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def shell_lines(code):
    """The words of each command, with the block's own variables filled in."""
    variables = dict(re.findall(r'\b([A-Z]+)="([^"]*)"', code))
    code = re.sub(r"\$([A-Z]+)", lambda name: variables.get(name[1], name[0]), code.replace("\\\n", " "))
    for line in code.splitlines():
        if re.search(r"lora-ffn |\.py\b", line := line.removesuffix(" > /dev/null")):
            yield from (shlex.split(command, comments=True) for command in re.split(r" (?:&&|\|) ", line))


@each_page
def test_commands_parse_and_their_scripts_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    for block in (block for block in blocks(page) if block.language != "python"):
        for name, text in re.findall(r"cat > (\S+) <<'END'\n(.*?)^END", block.code, re.M | re.S):
            (tmp_path / name).write_text(text, encoding="utf-8")
        for words in shell_lines(block.code):
            for i, word in enumerate(words):
                if re.match(r"(recipes|benchmarks|tests|docs)/", word):
                    assert (ROOT / word).exists(), f"{block}: {word}"
                if word == "lora-ffn":
                    parse(OPTIONS[words[i + 1]], words[i + 2 :], str(block))
                elif word in RECIPES:
                    parse(OPTIONS[RECIPES[word]], words[i + 1 :], str(block))


@each_page
def test_python_compiles_and_uses_names_and_keywords_that_exist(page):
    options = {name for kind in OPTIONS.values() for name in kind.model_fields}
    for name in re.findall(r"`(lora_ffn(?:\.\w+)+)", prose(page)):
        pkgutil.resolve_name(name)
    for block in (block for block in blocks(page) if block.language == "python"):
        compile(block.code, str(block), "exec")
        for node in ast.walk(ast.parse(block.code)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lora_ffn"):
                assert all(hasattr(import_module(node.module), alias.name) for alias in node.names), str(block)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "lora_ffn":
                assert hasattr(lora_ffn, node.attr), f"{block}: {node.attr}"
            elif isinstance(node, ast.Call) and re.fullmatch(r"lora_ffn[.\w]+", name := ast.unparse(node.func)):
                known = {None, *options, *inspect.signature(pkgutil.resolve_name(name)).parameters}
                assert {keyword.arg for keyword in node.keywords} <= known, str(block)


@each_page
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], f"{path}#{anchor}"


@each_page
def test_markers_are_known_and_outputs_are_filled_in(page):
    known = rf"needs: ({'|'.join(NEEDS)})|serves: \d+|output"
    for fence in FENCE.finditer(page.read_text(encoding="utf-8")):
        assert fence["marker"] is None or re.fullmatch(known, fence["marker"])
        assert fence["code"].strip()


def test_options_in_tables_exist():
    known = {flag(prefix + name) for kind in OPTIONS.values() for name in kind.model_fields for prefix in ("", "no_")}
    manual = [page for page in PAGES if page.name != "performance.md"]  # the benchmarks have options of their own
    named = {name for page in manual for name in re.findall(r"^\| `(--[\w-]+)", prose(page), re.M)}
    assert named and named <= known
