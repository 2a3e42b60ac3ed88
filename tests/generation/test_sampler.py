import copy
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from lora_ffn.adapters.attach import add_adapters
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.inference import SamplingOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.select import open_engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation import sampler as module
from lora_ffn.generation.cache import SharedCache, Span, attention_windows
from lora_ffn.generation.choose import Completion
from lora_ffn.generation.sampler import Sampler
from tests.families import FAMILIES
from tests.generation.support import GROUPS, STOPS, SYSTEM, TAILS, assert_stock_logprobs, sample, watch
from tests.tiny import randomize_adapters, tiny_model

FREELY = SamplingOptions(temperature=1)


def adapted(base):
    return randomize_adapters(add_adapters(base, "all_linear")).eval()


@pytest.fixture(scope="module")
def mistral():
    return adapted(FAMILIES["mistral"]())


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_the_stock_models(family):
    model = FAMILIES[family]()
    assert_stock_logprobs(model, sample(model, GROUPS[1::2], count=4, temperature=0.7, rows=5))


@pytest.mark.parametrize("name", ["fast", "plain"])
@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_logprobs_are_the_engines_at_the_same_temperature(family, name):
    model = adapted(FAMILIES[family]())
    engine = open_engine(model, EngineOptions(engine=name), training=False)
    engine.temperature = 0.6
    completions = sample(model, GROUPS[6:], count=4, temperature=0.6, engine=engine)
    examples = [Example([*c.prompt, *c.tokens], [IGNORE] * len(c.prompt) + c.tokens) for c in completions]
    for completion, logprobs in zip(completions, engine.logprobs(examples), strict=True):
        torch.testing.assert_close(completion.logprobs, logprobs.tolist(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_bfloat16_differs_only_by_rounding(family):
    model = adapted(FAMILIES[family]().bfloat16())
    assert_stock_logprobs(copy.deepcopy(model).float(), sample(model, rows=8), tolerance=0.1)


def test_tokens_follow_the_models_distribution():
    """Pairs, so that the second draw is also shown to be independent of the first."""
    model = tiny_model(vocab_size=6)
    with torch.no_grad():
        logprobs = model(input_ids=torch.tensor([[3, 4, 5, first] for first in range(6)])).logits.log_softmax(-1)
    expected = (logprobs[0, 2, :, None] + logprobs[:, 3]).exp().flatten().double()
    seen = Counter(tuple(completion.tokens) for completion in sample(model, [[3, 4, 5]] * 6000, count=2, stops=[]))
    counts = [seen[first, second] for first in range(6) for second in range(6)]
    assert chisquare(counts, expected / expected.sum() * 6000).pvalue > 0.01
    assert chisquare(counts).pvalue < 1e-9, "the test can tell distributions apart"


@given(
    prompts=st.lists(st.tuples(st.integers(40, 41), st.integers(0, 30), st.integers(42, 43)), min_size=2, max_size=8),
    pauses=st.lists(st.integers(0, 2), min_size=8, max_size=8),
    rows=st.integers(1, 5),
    pass_tokens=st.sampled_from([7, 2048]),
    online=st.booleans(),
)
def test_requests_join_a_running_batch_and_get_the_reply_they_would_alone(
    mistral, prompts, pauses, rows, pass_tokens, online
):
    def request(seed, first, count, last):
        return Completion((39, *[first] * count, last), 3 + seed % 3, FREELY if seed % 3 else SamplingOptions(), seed)

    sampler, finished = Sampler(mistral, STOPS, rows=rows, online=online), []
    sampler.pass_tokens = pass_tokens
    completions = [request(seed, *prompt) for seed, prompt in enumerate(prompts + prompts[-1:])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "SPLIT_TOKENS", 8)
        patch.setattr(module, "_ONLINE_PREFIX_GAIN", 4)
        for completion, pause in zip(completions, [*pauses, 0], strict=False):
            sampler.add(completion)
            finished += [done for _ in range(pause) if sampler.busy for done in sampler.step()]
        while sampler.busy:
            finished += sampler.step()
    assert Counter(finished) == Counter(completions)
    assert_stock_logprobs(mistral, completions)
    sampler.add(alone := request(1, *prompts[1]))
    while sampler.busy:
        sampler.step()
    assert alone.tokens == completions[1].tokens


def test_the_prefix_and_each_groups_prompt_are_computed_once():
    model = tiny_model()
    shapes = watch(model)
    completions = sample(model)
    prompts = len(SYSTEM) - 1 + sum(len(tail) + 1 for tail in TAILS)
    assert sum(shape.numel() for shape in shapes) == prompts + sum(len(own.tokens) - 1 for own in completions)
    assert len({tuple(own.tokens) for own in completions}) == len(completions)


def test_a_finished_reply_gives_up_its_place_in_the_next_step():
    model = tiny_model()
    shapes, sampler = watch(model), Sampler(model, [], rows=2)
    for seed, limit in enumerate([9, 2, 3, 4]):
        sampler.add(Completion(tuple(SYSTEM), limit, FREELY, seed))
    assert [[own.seed for own in sampler.step()] for _ in range(9)] == [[], [1], [], [], [2], [], [], [], [0, 3]]
    assert [shape.numel() for shape in shapes] == [len(SYSTEM)] + [2] * 8, "latecomers copy the prompt"


def test_every_stop_token_ends_a_reply_and_is_kept():
    completions = sample(tiny_model(), count=30)
    assert len({own.tokens[-1] for own in completions if own.stopped}) > 3
    assert all(own.stopped == (own.tokens[-1] in STOPS) and not set(own.reply) & set(STOPS) for own in completions)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_lack_of_memory_loses_no_token(family, caplog):
    model = FAMILIES[family]()
    expected, calls = [own.tokens for own in sample(model)], []

    def fail(*_):
        calls.append(None)
        if len(calls) in (1, 5, 12):
            raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_hook(fail)
    assert [own.tokens for own in sample(model)] == expected
    assert caplog.text.count("Out of memory") == 3


def test_a_row_that_never_fits_is_an_error():
    def fail(*_):
        raise torch.OutOfMemoryError

    model = tiny_model()
    model.lm_head.register_forward_hook(fail)
    with pytest.raises(LoraFfnError, match="Out of memory in the reply to one prompt"):
        sample(model)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(temperature):
    model = tiny_model()
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(LoraFfnError, match="not finite"):
        sample(model, temperature=temperature)


def test_no_pass_reads_a_value_back_from_the_device(monkeypatch):
    """A tensor on the meta device has no values, so any read of one raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no meta device
    model = tiny_model().to("meta")
    cache = SharedCache(model, windows := attention_windows(model), prefix := SharedCache(model, windows))
    prefix.feed([Span(SYSTEM, 0)])
    cache.feed([Span([7], 30, 30), Span([7, 8, 9], 20, 20)])
    assert cache.feed([Span([7], 23, 20)] * 3, [1, 1, 1]).shape == (3, 264)


def test_a_dropped_request_leaves_the_others_as_they_were(mistral):
    sampler = Sampler(mistral, [], rows=3)
    completions = [Completion((*SYSTEM, 80 + seed), 5, FREELY, seed) for seed in range(5)]
    for completion in completions:
        sampler.add(completion)
    sampler.step()
    sampler.drop(running := completions.pop(0))
    sampler.drop(waiting := completions.pop(2))
    while sampler.busy:
        sampler.step()
    assert (len(running.tokens), waiting.tokens) == (1, [])
    assert_stock_logprobs(mistral, completions)


def test_online_a_system_prompt_is_kept_for_requests_that_come_one_by_one():
    model, system = tiny_model(), tuple(range(40, 140))
    shapes, sampler = watch(model), Sampler(model, [], online=True)
    completions = [Completion((*system, 200 + seed, 9), 1, FREELY, seed) for seed in range(4)]
    for completion in completions:
        sampler.add(completion)
        assert sampler.step() == [completion]
    assert [shape.numel() for shape in shapes] == [102, 100, 2, 2, 2]
    assert_stock_logprobs(model, completions)
