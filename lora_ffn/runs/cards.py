"""The model card of a run: its README.md, in the form that the Hugging Face Hub reads."""

import html
import re
import zlib
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

import yaml

from lora_ffn.errors import LoraFfnError
from lora_ffn.runs.record import RunRecord, read_run
from lora_ffn.terminal import printable

CARD = "README.md"


def has_unedited_card(folder: Path) -> bool:
    """Whether the run's README.md is as a run wrote it, and so holds nothing of the user's."""
    try:
        text = (folder / CARD).read_text(encoding="utf-8")
        return text in (_sealed(text.rpartition("\n<!--")[0]), _unsealed_card(read_run(folder)))
    except (OSError, LoraFfnError, KeyError, TypeError, ValueError):  # a damaged record cannot vouch for its card
        return False


def model_card(record: RunRecord) -> str:
    """Cards get published, so this one holds no row, no system prompt and no local path."""
    note, imports, system = "", "", ""
    if record.format.get("system"):
        note = "\nIt was trained with a system prompt, which is in run.json.\n"
        imports = "import json\n\n"
        system = (
            'with open("run.json", encoding="utf-8") as file:\n'
            '    messages.insert(0, {"role": "system", "content": json.load(file)["format"]["system"]})\n'
        )
    arguments = f", **{kwargs!r}" if (kwargs := record.format.get("chat_template_kwargs")) else ""
    resize = f"base.resize_token_embeddings({size})\n" if (size := record.adapter.get("vocabulary")) else ""
    kind = record.base.get("architecture") or "AutoModelForCausalLM"
    return _sealed(f"""{_facts(record, _escaped, _code)}
## Use it

In this folder, run `lora-ffn chat .`, or load it with PEFT:

```python
{imports}from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig, {kind}

base = {kind}.from_pretrained({_base_arguments(record)})
{resize}model = PeftModel.from_pretrained(base, ".")
tokenizer = AutoTokenizer.from_pretrained(".")
# PEFT does not read the tokens that end a reply.
model.generation_config = base.generation_config = GenerationConfig.from_pretrained(".")

messages = [{{"role": "user", "content": "Hello"}}]
{system}inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"{arguments}
)
output = model.generate(**inputs, max_new_tokens=256)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```
{note}""")


def _sealed(text: str) -> str:
    return f"{text}\n<!-- Once edited, this card is never replaced. {zlib.crc32(text.encode()):08x} -->\n"


def _unsealed_card(record: RunRecord) -> str:
    """The first release's cards have no checksum, so only writing one again shows whether it was edited."""
    system = "\nIt was trained with a system prompt, which is in run.json.\n" if record.format.get("system") else ""
    return f"""{_facts(record, str, "`{}`".format)}
## Use it

In this folder, run `lora-ffn chat .`, or load it with PEFT:

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base = AutoModelForCausalLM.from_pretrained({_base_arguments(record)})
model = PeftModel.from_pretrained(base, ".")
tokenizer = AutoTokenizer.from_pretrained(".")
```
{system}"""


def _base_name(record: RunRecord) -> str:
    path = PureWindowsPath(record.base["name"])  # reads both kinds of separator
    return path.name or path.anchor if path.anchor else record.base["name"]


def _base_arguments(record: RunRecord) -> str:
    return repr(_base_name(record)) + (f", revision={record.base['revision']!r}" if record.base["revision"] else "")


def _escaped(name: str) -> str:
    """As text in Markdown, a table's cell included. An underscore inside a word is no markup."""
    return re.sub(r"[\\`*|\[\]~#$]|\b_|_\b", r"\\\g<0>", html.escape(printable(name), quote=False))


def _code(name: str) -> str:
    return f"`{name}`" if re.fullmatch(r"[\w./ -]*", name) else _escaped(name)


def _facts(record: RunRecord, text: Callable[[str], str], code: Callable[[str], str]) -> str:
    """The front matter, the title and the table. `text` and `code` spell a name in Markdown."""
    settings, adapter, results, base = record.settings, record.adapter, record.results, _base_name(record)
    header = {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["lora", "lora_ffn"]}
    if base == record.base["name"]:  # not a local folder
        header["base_model"] = base
    facts = {
        "Base model": code(base) + (f", revision {code(record.base['revision'])}" if record.base["revision"] else ""),
        "Strategy": "that of the adapter it started from" if settings["init_adapter"] else code(settings["strategy"]),
        "Adapted matrices": ", ".join(adapter["matrices"]),
        "Rank, alpha": f"{adapter['rank']}, {adapter['alpha']:g}",
        "Trainable parameters": f"{adapter['trainable']:,}",
        "Formula": f"{adapter['formula']} = {adapter['formula_with_numbers']}",
        "Learning rate": f"{settings['lr']:g}, {settings['schedule']}" + " (Muon)" * (settings["optimizer"] == "muon"),
        "Base precision in training": settings["quantize"] or settings["dtype"],
    }
    if "tokens" in adapter:
        facts["Formula"] += f", and {adapter['token_parameters']:,} in the rows of {len(adapter['tokens'])} tokens"
    if settings.get("beta") is not None:
        facts["Objective"] = f"{settings['objective'].upper()}, beta {settings['beta']:g}"
    if results:
        facts["Training"] = f"{results['kept_step']:,} steps of {settings['batch_size']} rows"
    if "reward" in results.get("held_out_before", ()):
        before, after = results["held_out_before"]["reward"], results["held_out"]["reward"]
        facts["Held-out reward"] = f"{before:.4f} before, {after:.4f} after"
    elif results.get("eval_loss") is not None:
        facts["Held-out loss"] = f"{results['eval_loss_before']:.4f} before, {results['eval_loss']:.4f} after"
    if results.get("demo"):
        facts["Data"] = "The generated demo task that ships with lora_ffn"
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    return f"""---
{yaml.safe_dump(header)}---

# A LoRA adapter for {text(base)}

Trained with lora_ffn {record.versions["lora-ffn"]}.

| | |
|---|---|
{table}
"""
