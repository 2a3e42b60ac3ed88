"""Score one model's greedy replies with reward functions."""

from collections.abc import Sequence

from torch import nn

from lora_ffn.config.inference import ScoreOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.conversation import last_text
from lora_ffn.data.corpus import Corpus
from lora_ffn.engine.base import Engine
from lora_ffn.evaluation.metrics import ANY, SHARE, estimate
from lora_ffn.evaluation.score import drawn_rows
from lora_ffn.evaluation.scores import Prediction, Scores
from lora_ffn.generation.decode import GREEDY, Progress, finish, requests, unreported
from lora_ffn.generation.sampler import Sampler
from lora_ffn.objectives.grpo import MAX_NEW_TOKENS
from lora_ffn.rewards.reward import Reward
from lora_ffn.rewards.rollouts import applied, score_groups


def score_rewards(
    model: nn.Module,
    chat: ChatFormat,
    corpus: Corpus,
    rewards: Sequence[Reward],
    *,
    options: ScoreOptions,
    engine: Engine | None = None,
    progress: Progress = unreported,
) -> Scores:
    """The mean "reward" of a corpus of prompts, and of several rewards each one's. A score of None is left out."""
    rows = corpus.select(drawn_rows(corpus, options))
    completions = requests(model, [row[0].input_ids for row in rows], options.max_new_tokens or MAX_NEW_TOKENS, GREEDY)
    finish(Sampler(model, chat.stop_ids, rows=options.batch_size, engine=engine), completions, progress)
    rollouts = [rollout for [rollout] in score_groups(rewards, chat, rows, completions)]
    applied(rollouts)

    columns = {"reward": [rollout.reward for rollout in rollouts]}
    limits = {"reward": SHARE if [(reward.builtin, reward.weight) for reward in rewards] == [(True, 1)] else ANY}
    for reward in rewards if rewards[1:] else ():
        columns[f"reward/{reward.name}"] = [rollout.scores[reward.name] for rollout in rollouts]
        limits[f"reward/{reward.name}"] = SHARE if reward.builtin else ANY
    tallies = {
        name: estimate(
            [(value or 0, value is not None) for value in values],
            rows.groups.tolist(),
            lambda sums: sums[0] / max(1, sums[1]),
            limits=limits[name],
        )
        for name, values in columns.items()
        if set(values) != {None}
    }
    predictions = []
    for index, rollout in enumerate(rollouts):
        row = rows.conversation(index)
        own = {name: values[index] for name, values in columns.items()}
        references = [row.answer] if row.answer else []
        predictions.append(
            Prediction(last_text(row.prompt), rollout.text, references, not rollout.completion.stopped, own)
        )
    return Scores(len(rows), tallies, predictions)
