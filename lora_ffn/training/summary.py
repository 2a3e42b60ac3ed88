"""A finished run in a few labelled lines, for a terminal or a notebook."""

import base64
import html
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from lora_ffn.runs.record import CURVE
from lora_ffn.terminal import byte_size, counted, printable, shortened

LONGEST_QUOTE = 240


def figures_text(figures: dict[str, float], shown: Sequence[str]) -> str:
    return "  ".join(f"{name.replace('_', ' ')} {figures[name]:.4f}" for name in shown if name in figures)


def outcome_facts(result: Any, shown: Sequence[str]) -> dict[str, str]:
    """Of a `RunResult`. `shown` names the held-out figures."""
    steps, facts = len(result.steps), {}
    facts["Trained"] = (
        f"{counted(steps, 'step')} in {timedelta(seconds=round(result.seconds))}"
        f"{', stopped early' if result.stopped_early else ''}, "
        f"{result.tokens_per_second:,.0f} tokens/s, peak memory {byte_size(result.peak_memory)}"
    )
    if result.eval_loss is not None and result.eval_loss_before is not None:
        before = result.held_out_before | {"loss": result.eval_loss_before}
        after = result.held_out | {"loss": result.eval_loss}

        def change(end: str = "") -> str:
            pairs = ((name, name + end) for name in shown if name + end in before)
            return "; ".join(
                f"{figures_text({n: before[key]}, [n])} before, {after[key]:.4f} after" for n, key in pairs
            )

        facts["Held-out"] = change()
        if result.eval_loss >= result.eval_loss_before:
            facts["Held-out"] += ". It did not improve: try a lower --lr, fewer --epochs or more rows"
        sources = [name.removeprefix("loss/") for name in before if name.startswith("loss/")]
        facts |= {f"Source {number}": change(f"/{number}") for number in sources}
    if result.drift is not None:
        facts["Drift"] = f"{result.drift:.2f} nats a token from the base on general text (0: no change)"
    best = f" (the adapter of step {result.kept_step}, the best)" if result.kept_step != steps else ""
    return facts | {"Saved": f"{result.output}{best}"}


def sample_facts(sample: Any) -> dict[str, str]:
    return {
        label.capitalize(): shortened(text, LONGEST_QUOTE) if label == "prompt" else text
        for label, text in vars(sample).items()
        if text or label != "expected"
    }


def summary_html(result: Any) -> str:
    shown = [name for name in ("loss", "reward_accuracy", "reward_margin", "reward") if name in result.held_out_before]
    parts = [_table(outcome_facts(result, shown or ["loss"]))]
    if (curve := Path(result.output, CURVE)).is_file():
        picture = base64.b64encode(curve.read_bytes()).decode()
        parts.append(f'<img alt="The loss by step" width="560" src="data:image/png;base64,{picture}">')
    return "\n".join([*parts, *(_table(sample_facts(sample)) for sample in result.samples)])


def _table(facts: dict[str, str]) -> str:
    """A notebook typesets what stands between dollar signs, except in <code>."""
    rows = (
        f'<tr><th>{label}</th><td style="text-align: left"><code style="white-space: pre-wrap">'
        f"{html.escape(printable(fact))}</code></td></tr>"
        for label, fact in facts.items()
    )
    return f"<table>{''.join(rows)}</table>"
