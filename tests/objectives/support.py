"""Preference rows, and stock PEFT's log-probabilities of them."""

import torch

from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def pairs(count, start=0):
    """Sides of different lengths, some of which begin alike."""
    return [
        {"prompt": f"{i}+{i}?", "chosen": f"{2 * i}" + "!" * (i % 3), "rejected": f"{2 * i + i % 2} or so"[: 3 + i % 4]}
        for i in range(start, start + count)
    ]


def labelled(count, start=0):
    """Two good replies for each bad one."""
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if i % 3 else "rejected"], "label": bool(i % 3)}
        for i, row in enumerate(pairs(count, start))
    ]


def rows_for(objective, count, start=0):
    return (labelled if objective == "kto" else pairs)(count, start)


def rendered(prompt):
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


def reply_logprobs(model, prompt, reply):
    """Of each token of the reply and its end, from the stock model's full logits."""
    context, answer = TOKENIZER([rendered(prompt), f"{reply}<|im_end|>"]).input_ids
    logits = model(input_ids=torch.tensor([context + answer])).logits[0, len(context) - 1 : -1]
    return torch.distributions.Categorical(logits=logits).log_prob(torch.tensor(answer))
