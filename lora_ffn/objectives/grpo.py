"""GRPO: sample a group of replies to each prompt, and move towards those that scored above the group's mean.

With A a reply's advantage and d = log π_ref − log π, each token's loss is

    ρ · (β · (eᵈ − d − 1) − A),   ρ = π / π_sampler

Replies are used once, straight after sampling, so ρ is 1, only its gradient counts, and there is nothing to clip.
"""

from collections.abc import Sequence
from functools import partial
from statistics import fmean, pstdev, stdev
from typing import Any

from torch import Tensor
from transformers import TrainerState

from lora_ffn.config.inference import SamplingOptions
from lora_ffn.config.train import TrainConfig
from lora_ffn.data.conversation import last_text
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.data.prepare import PreparedData
from lora_ffn.engine.base import Abandoned
from lora_ffn.engine.batch import Batch, Metrics
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.decode import finish, requests
from lora_ffn.generation.sampler import Sampler
from lora_ffn.loading.arguments import Given
from lora_ffn.objectives.context import Context, MakeWork, Work
from lora_ffn.objectives.reference import Reference
from lora_ffn.rewards.find import check_rows, find_rewards
from lora_ffn.rewards.reward import Reward
from lora_ffn.rewards.rollouts import Rollout, applied, score_groups
from lora_ffn.runs.log import Step

MAX_NEW_TOKENS = 256
DEFAULTS = {
    **{"reward": None, "reward_weights": None, "generations": 8, "max_new_tokens": MAX_NEW_TOKENS},
    **{"temperature": 1.0, "beta": 0.0, "grpo_loss": "dapo"},
}
EPSILON = 1e-4  # added to a group's standard deviation
GROUPS_WITHOUT_SIGNAL = 80  # a run stops once it has seen so many and none has differed
CUT_OFF_STEPS, MOST_CUT_OFF = 3, 0.25


def bind(config: TrainConfig, data: PreparedData, given: Given) -> MakeWork:
    if config.shard:
        raise LoraFfnError(
            "Sampling cannot run on a sharded base. Leave out --shard; --quantize nf4 also saves memory."
        )
    rewards = find_rewards(config, given.rewards)
    for rows in filter(None, (data.train, data.held_out)):
        check_rows(rewards, rows)
    return partial(grpo, rewards)


def grpo(rewards: list[Reward], rows: Corpus, context: Context) -> Work:
    """Held-out rows get one greedy reply each, as in `eval`, and their loss is minus its mean reward."""
    groups = _roll_out(rewards, rows, context)
    rollouts = [rollout for group in groups for rollout in group]
    figures = _figures(rollouts)
    if context.held_out:
        scores = applied(rollouts)
        return Work(Batch([], lambda *_: {}, len(scores)), figures | {"loss": -fmean(scores)})
    found = [advantages([rollout.reward for rollout in group]) for group in groups]
    logprobs = [logprob for rollout in rollouts for logprob in rollout.completion.logprobs]
    figures |= {
        "equal_groups": fmean(not any(group) for group in found),
        "entropy": -fmean(logprobs),
        "completion_tokens": len(logprobs),
        "tokens": len(logprobs) + sum(len(rollout.completion.prompt) for rollout in rollouts),
    }
    examples = [
        Example([*own.prompt, *own.tokens], [IGNORE] * len(own.prompt) + own.tokens)
        for own in (rollout.completion for rollout in rollouts)
    ]
    batch = policy_batch(examples, [value for group in found for value in group], context.config, context.reference)
    shown = next((index for index, group in enumerate(found) if any(group)), 0)
    prompt = last_text(rows.conversation(shown).prompt)
    return Work(batch, figures, [_record(prompt, *pair) for pair in zip(groups[shown], found[shown], strict=True)])


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Of one group. A reply that no reward scored has none, and is no part of the mean."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(known), stdev(known) + EPSILON
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def policy_batch(examples: list[Example], gains: list[float], config: TrainConfig, reference: Reference) -> Batch:
    """A reply with no advantage counts in the denominator, but without β it has no gradient and so needs no pass."""
    tokens, beta = sum(example.label_count for example in examples), config.beta
    counts = {"dapo": tokens, "grpo": len(examples), "dr_grpo": len(examples) * (config.max_new_tokens or 0)}
    count = counts[config.grpo_loss or "dapo"]
    kept = [i for i, gain in enumerate(gains) if gain or beta]
    anchors = reference.logprobs(examples) if beta else []

    def loss(index: int, logprobs: list[Tensor]) -> Metrics:
        own, total = logprobs[0], Tensor.mean if config.grpo_loss == "grpo" else Tensor.sum
        ratio = (own - own.detach()).exp()
        if not beta:
            return {"loss": total(ratio) * -gains[kept[index]]}
        distance = anchors[index] - own
        kl = distance.exp() - distance - 1
        return {"loss": total(ratio * (beta * kl - gains[index])), "kl": kl.sum() * (count / tokens)}

    # Each reply's loss stands alone once its advantage is known, so passes and processes may split a group.
    return Batch([[examples[i]] for i in kept], loss, count, dropout=False)


def _roll_out(rewards: list[Reward], rows: Corpus, context: Context) -> list[list[Rollout]]:
    """Each process samples and scores some of the rows, and all get every group. If one fails, all do."""
    config, engine, world = context.config, context.engine, context.world
    assert config.generations and config.temperature and config.max_new_tokens
    size, temperature = (1, 0) if context.held_out else (config.generations, config.temperature)
    prompts = [row[0].input_ids for row in rows for _ in range(size)]
    sampling = SamplingOptions(temperature=temperature, seed=context.seed)
    own = range(len(rows) * world.rank // world.size, len(rows) * (world.rank + 1) // world.size)
    completions = requests(engine.model, prompts, config.max_new_tokens, sampling)[own.start * size : own.stop * size]
    outcome: list[list[Rollout]] | Exception
    try:
        finish(Sampler(engine.model, context.chat.stop_ids, engine=engine), completions)
        state = TrainerState(global_step=context.updates, max_steps=context.steps)
        outcome = score_groups(rewards, context.chat, rows.select(own), completions, state)
    except (Abandoned, LoraFfnError) as error:
        outcome = error
    groups = []
    for rank, part in enumerate(world.gather(outcome)):
        if isinstance(part, Exception):
            raise outcome if rank == world.rank and isinstance(outcome, Exception) else part
        groups += part
    return groups


def _figures(rollouts: list[Rollout]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for rollout in rollouts:
        own = {"reward": rollout.reward} | {f"reward/{name}": score for name, score in rollout.scores.items()}
        own |= {f"logged/{name}": value for name, value in rollout.logged.items()}
        own |= {"completion_length": len(rollout.completion.tokens), "cut_off": not rollout.completion.stopped}
        for name, value in own.items():
            if value is not None:
                columns.setdefault(name, []).append(value)
    spread = {"reward_std": pstdev(columns["reward"])} if "reward" in columns else {}
    return {name: fmean(values) for name, values in columns.items()} | spread


def _record(prompt: str, rollout: Rollout, advantage: float) -> dict[str, Any]:
    own = {"prompt": prompt, "completion": rollout.text, "reward": rollout.reward, "advantage": advantage}
    extras = {"extra": rollout.extras} if rollout.extras else {}
    return own | {"rewards": rollout.scores, "cut_off": not rollout.completion.stopped} | extras


def watch(log: list[Step], config: TrainConfig, finished: bool) -> dict[str, str]:
    """Stops a run that has nothing to learn from, and warns of replies that the length limit cuts off."""
    cut_off = fmean(step.metrics["cut_off"] for step in log[-CUT_OFF_STEPS:])
    longer = f"{cut_off:.0%} of the latest replies were cut off at --max-new-tokens {config.max_new_tokens}"
    enough = finished or len(log) * config.batch_size >= GROUPS_WITHOUT_SIGNAL
    if enough and all(step.metrics["equal_groups"] == 1 for step in log):
        means = [step.metrics["reward"] for step in log if "reward" in step.metrics]
        found = f"The mean reward is {fmean(means):.3g}." if means else "Every reward returned None."
        raise LoraFfnError(
            f"Stopped after step {len(log)}: the replies to a prompt have never differed in reward, so there is "
            f"nothing to learn from. {found} {f'{longer}: raise it. ' * (cut_off > MOST_CUT_OFF)}Read the replies in "
            "rollouts.jsonl. If all fail, reward partial success, raise --generations, or first train on a few good "
            "answers and pass that run as --init-adapter. If all pass, use harder prompts. If all are alike, raise "
            "--temperature."
        )
    if len(log) < CUT_OFF_STEPS or cut_off <= MOST_CUT_OFF:
        return {}
    return {"cut_off": f"{longer}, and were scored unfinished. Raise it, unless short replies are what you want."}
