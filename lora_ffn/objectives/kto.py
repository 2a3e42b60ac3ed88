"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on replies that are labelled good or bad."""

import torch
from torch import Tensor

from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.batch import Batch, Metrics
from lora_ffn.model.load import context_length
from lora_ffn.objectives.context import Context, Work
from lora_ffn.objectives.pairs import Coefficients, Side


def labelled_figures(reply: Side, good: bool, beta: float) -> Metrics:
    """Good replies count as chosen, and bad ones as rejected."""
    reward, name = reply.reward(beta), "chosen" if good else "rejected"
    accuracy = (1 + torch.sign(reward if good else -reward)) / 2
    return {"reward_accuracy": accuracy, f"{name}_reward": reward, f"{name}_logprob": reply.logprob}


def kto(rows: Corpus, context: Context) -> Work:
    """The mean of σ(β (z - s)) for a good reply and λ σ(β (s - z)) for a bad one, where s = log π - log π_ref.

    z estimates KL(π ‖ π_ref), and has no gradient: the mean s of each prompt with another row's reply, or 0 if less.
    """
    examples, good, options = [example for [example] in rows], rows.good, Coefficients.of(context.config)
    references, kl = _reference(examples, context) if context.updates else (None, 0.0)
    good_tokens = sum(example.label_count for example, is_good in zip(examples, good, strict=True) if is_good)
    token_weight = options.sft_weight * len(examples) / max(1, good_tokens)
    sizes = {side: good.count(side) for side in (True, False)}

    def loss(index: int, logprobs: list[Tensor]) -> Metrics:
        own = logprobs[0].sum()
        reply = Side(own, len(logprobs[0]), references[index] if references else own.detach())
        gain = options.beta * (reply.log_ratio - kl)
        total = torch.sigmoid(-gain) - token_weight * own if good[index] else options.bad_weight * torch.sigmoid(gain)
        figures = labelled_figures(reply, good[index], options.beta)
        accuracy, share = figures.pop("reward_accuracy"), sizes[good[index]] / len(examples)
        figures = {name: value / share for name, value in figures.items()}  # each is a mean over its own side
        margin = figures["chosen_reward"] if good[index] else -figures["rejected_reward"]
        return {"loss": total, "reward_accuracy": accuracy, "reward_margin": margin} | figures

    return Work(Batch([[example] for example in examples], loss, count=len(examples), dropout=False), {"kl": kl})


def _reference(examples: list[Example], context: Context) -> tuple[list[float], float]:
    """log π_ref of each example, and z. The mismatched examples change with the step, but share their prompts' pass."""
    limit = context_length(context.engine.model.config)
    others = [_mismatched(own, examples[i - 1], limit) for i, own in enumerate(examples) if len(examples) > 1]
    found = [*context.reference.logprobs(examples + others), *(context.policy.logprobs(others) if others else ())]
    sums, count = torch.stack([logprobs.sum() for logprobs in found]), len(examples)
    kl = float((sums[2 * count :] - sums[count : 2 * count]).mean()) if others else 0.0
    return sums[:count].tolist(), max(kl, 0.0)


def _mismatched(asked: Example, answered: Example, limit: int | None) -> Example:
    """The prompt of one with the reply of the other, as far as the model's context holds it."""
    end, start = (next(i for i, label in enumerate(one.labels) if label != IGNORE) for one in (asked, answered))
    ids, labels = asked.input_ids[:end] + answered.input_ids[start:], asked.labels[:end] + answered.labels[start:]
    return Example(ids[:limit], labels[:limit])
