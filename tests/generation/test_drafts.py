import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.config.inference import SamplingOptions
from lora_ffn.generation import drafts
from lora_ffn.generation.choose import Completion
from lora_ffn.generation.decode import finish, requests
from lora_ffn.generation.drafts import Drafter
from lora_ffn.generation.sampler import Sampler
from tests.families import FAMILIES
from tests.generation.support import GROUPS, STOPS, assert_stock_logprobs, sample, watch
from tests.tiny import tiny_model

STOP = 0
CHOICES = [
    {},
    {"temperature": 1},
    {"repetition_penalty": 1.5},
    {"temperature": 0.7, "top_k": 5, "repetition_penalty": 2},
]


def passes(drafter, prompt, reply, rows=1):
    """How many a model that writes `reply` would need, and how many guesses they would hold."""
    completion, count, guessed, draft = Completion(tuple(prompt), len(reply), SamplingOptions()), 0, 0, []
    while not completion.finished:
        count, guessed = count + 1, guessed + len(draft)
        for guess in [*draft, None]:
            completion.tokens.append(reply[len(completion.tokens)])
            if completion.tokens[-1] != guess:
                break
        draft = drafter.draft(completion, rows)
    return count, guessed


@pytest.fixture(scope="module")
def model():
    return FAMILIES["gemma2"]()


@given(seed=st.integers(0, 999), choice=st.sampled_from(CHOICES), rows=st.integers(1, 5))
def test_no_guess_changes_a_reply(model, seed, choice, rows):
    def replies(draft):
        completions = requests(model, GROUPS[6:14:2], 9, SamplingOptions(**choice, seed=seed))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Drafter, "draft", lambda _, completion, __: draft(completion))
            finish(Sampler(model, STOPS[:6], rows=rows), completions)
        return completions

    def partly_right(completion):
        right = truth[completion.seed][len(completion.tokens) : completion.limit - 1][: luck.randrange(6)]
        return [token if luck.random() < 0.7 else 50 for token in right]

    plain, luck = replies(lambda _: []), random.Random(seed)
    truth = {own.seed: own.tokens for own in plain}
    for expected, found in zip(plain, replies(partly_right), strict=True):
        assert found.tokens == expected.tokens
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_reply_that_was_written_before_takes_few_passes():
    model = tiny_model()
    shapes, sampler, counts = watch(model), Sampler(model, []), []
    for _ in range(3):
        shapes.clear()
        completions = sample(model, GROUPS[:1], count=40, temperature=0, sampler=sampler)
        counts.append(len(shapes))
        assert_stock_logprobs(model, completions)
    assert counts[-1] < 15 < counts[0]


def test_a_value_is_copied_from_the_prompt_into_a_known_frame():
    drafter, luck = Drafter([STOP]), random.Random(0)
    for _ in range(10):
        value = luck.sample(range(100, 50_000), 8)
        count, _ = passes(drafter, [1, *value, 2], [*range(10, 18), *value, *range(20, 28)])
    assert count <= 8, "of 24"


def test_text_that_cannot_be_foreseen_gets_next_to_no_guesses():
    drafter, luck = Drafter([STOP]), random.Random(0)
    assert sum(passes(drafter, [1], luck.choices(range(1, 40), k=200))[1] for _ in range(10)) < 60


def test_nothing_is_guessed_in_a_large_batch():
    assert passes(Drafter([STOP]), [1], [5, 6] * 20, rows=drafts.MOST_ROWS + 1) == (40, 0)


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(drafts, "MOST_CONTEXTS", 100)
    drafter = Drafter([STOP])
    for start in range(1, 2000, 20):
        passes(drafter, [1], range(start, start + 20))
    assert len(drafter._replies) <= 100 + len(drafts.ORDERS)
    assert not drafter._texts
