"""The model card of a run: its README.md, in the form that the Hugging Face Hub reads."""

from pathlib import Path, PureWindowsPath

import yaml

from lora_ffn.runs import RunRecord

_SIGNATURE = "Trained with lora_ffn"


def is_model_card(path: Path) -> bool:
    """Whether a run wrote this file, rather than the user."""
    return path.is_file() and f"\n{_SIGNATURE} ".encode() in path.read_bytes()


def model_card(record: RunRecord) -> str:
    """Cards get published, so this one holds no row, no system prompt and no local path."""
    settings, adapter, results = record.settings, record.adapter, record.results
    path = PureWindowsPath(record.base["name"])  # reads both kinds of separator
    base = path.name if path.anchor else record.base["name"]
    header = {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["lora", "lora_ffn"]}
    if not path.anchor:
        header["base_model"] = base
    facts = {
        "Base model": f"`{base}`" + (f", revision `{record.base['revision']}`" if record.base["revision"] else ""),
        "Strategy": "that of the adapter it started from" if settings["init_adapter"] else f"`{settings['strategy']}`",
        "Adapted matrices": ", ".join(adapter["matrices"]),
        "Rank, alpha": f"{adapter['rank']}, {adapter['alpha']:g}",
        "Trainable parameters": f"{adapter['trainable']:,}",
        "Formula": f"{adapter['formula']} = {adapter['formula_with_numbers']}",
        "Learning rate": f"{settings['lr']:g}, {settings['schedule']}",
        "Base precision in training": settings["quantize"] or settings["dtype"],
    }
    if results:
        facts["Training"] = f"{results['kept_step']:,} steps of {settings['batch_size']} rows"
    if results.get("eval_loss") is not None:
        facts["Held-out loss"] = f"{results['eval_loss_before']:.4f} before, {results['eval_loss']:.4f} after"
    if results.get("demo"):
        facts["Data"] = "The generated demo task that ships with lora_ffn"
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    revision = f", revision={record.base['revision']!r}" if record.base["revision"] else ""
    system = "\nIt was trained with a system prompt, which is in run.json.\n" if record.format.get("system") else ""
    kind = record.base.get("architecture") or "AutoModelForCausalLM"
    return f"""---
{yaml.safe_dump(header)}---

# A LoRA adapter for {base}

{_SIGNATURE} {record.versions["lora-ffn"]}.

| | |
|---|---|
{table}

## Use it

In this folder, run `lora-ffn chat .`, or load it with PEFT:

```python
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig, {kind}

base = {kind}.from_pretrained({base!r}{revision})
model = PeftModel.from_pretrained(base, ".")
tokenizer = AutoTokenizer.from_pretrained(".")
# PEFT does not read the tokens that end a reply.
model.generation_config = base.generation_config = GenerationConfig.from_pretrained(".")
```
{system}"""
