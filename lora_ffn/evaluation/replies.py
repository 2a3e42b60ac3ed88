"""Compare replies with their references, whatever wrote them."""

import re
from collections.abc import Callable, Mapping, Sequence

from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.choose import Metric
from lora_ffn.evaluation.custom import score_function
from lora_ffn.evaluation.fields import score_fields
from lora_ffn.evaluation.labels import confusions, expected_labels, label_accuracy, label_scores
from lora_ffn.evaluation.metrics import SHARE, Measured, mean_where, overlap
from lora_ffn.evaluation.scores import Prediction, Scores
from lora_ffn.evaluation.tasks import Task
from lora_ffn.generation.answers import answer_pattern, extracted, written_calls


def score_replies(
    tasks: Sequence[Task],
    replies: Sequence[tuple[str, bool]],
    metrics: Mapping[str, Metric],
    final_text: Callable[[str], str],
    extract: str | None,
) -> Scores:
    """Each reply is its text and whether it was cut off. `final_text` takes the reasoning off one."""
    pattern, units = answer_pattern(extract), [task.unit for task in tasks]
    texts = [final_text(text) for text, _ in replies]
    references = [[final_text(reference) for reference in task.references] for task in tasks]
    answers = [_answer(text, pattern) for text in texts]
    expected = expected_labels(answers, [[_answer(text, pattern) for text in choices] for choices in references])

    def measure(name: str, metric: Metric) -> Measured:
        if callable(metric):
            return score_function(name, metric, [task.prompt for task in tasks], texts, references, units)
        if metric == "exact_match":
            right: list[float | None] = [
                float(any(_matches(text, reference, pattern, task.calls_tools) for reference in choices))
                for text, choices, task in zip(texts, references, tasks, strict=True)
            ]
            return Measured({name: mean_where(right, units, limits=SHARE)}, {name: right})
        if metric == "label_accuracy":
            right = [float(a == b) for a, b in zip(answers, expected, strict=True)]
            return Measured(
                {name: label_accuracy(answers, expected, units)}, {} if "exact_match" in metrics else {name: right}
            )
        if metric != "field_accuracy":
            return overlap(name, texts, references, units)
        if not (fields := score_fields(texts, references, units)).tallies:
            raise LoraFfnError("field_accuracy needs answers that are JSON objects or arrays. Choose other --metrics.")
        return fields

    measured = [measure(name, metric) for name, metric in metrics.items()]
    each = {name: values for own in measured for name, values in own.rows.items()}
    by_label = metrics.get("label_accuracy") == "label_accuracy"
    return Scores(
        rows=len({row for task in tasks for row in task.rows}),
        tallies={name: tally for own in measured for name, tally in own.tallies.items()},
        predictions=[
            Prediction(task.prompt, text, task.references, cut_off, {name: values[i] for name, values in each.items()})
            for i, (task, (text, cut_off)) in enumerate(zip(tasks, replies, strict=True))
        ],
        labels=label_scores(answers, expected) if by_label else {},
        confusions=confusions(answers, expected) if by_label else [],
    )


def _answer(text: str, pattern: re.Pattern[str] | None) -> str:
    return (extracted(text, pattern) or text) if pattern else text


def _matches(text: str, reference: str, pattern: re.Pattern[str] | None, calls_tools: bool) -> bool:
    if calls_tools and (calls := written_calls(reference)):
        return written_calls(text) == calls
    if pattern is None:
        return text == reference
    answer = extracted(reference, pattern)
    return extracted(text, pattern) == answer if answer is not None else reference in (text, extracted(text, pattern))
