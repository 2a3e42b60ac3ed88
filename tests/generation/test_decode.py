import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.adapters.attach import add_adapters
from lora_ffn.config.inference import SamplingOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation import cache, drafts
from lora_ffn.generation.decode import complete, was_cut_off
from tests.families import FAMILIES, HYBRID
from tests.generation.support import STOPS, watch
from tests.tiny import randomize_adapters, tiny_model

SYSTEM = list(range(40, 50))
PROMPTS = [SYSTEM + tail for tail in ([60], [61, 62, 63, 64, 65, 66, 67, 68], [61, 62, 70], [], [90, 91])]


def stock(model, prompt, stops=STOPS, count=8, **options):
    """transformers' own generate, on one row without padding."""
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=stops, **options
    )
    return [token for token in output[0, len(prompt) :].tolist() if token not in stops]


@pytest.fixture(scope="module")
def llama():
    return randomize_adapters(add_adapters(tiny_model(), "all_linear"))


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_equal_stock_greedy_generation(family):
    model = randomize_adapters(add_adapters(FAMILIES[family](), "all_linear"))
    expected = [stock(model, prompt) for prompt in PROMPTS]
    shapes = watch(model)
    assert complete(model, PROMPTS, STOPS, max_new_tokens=8) == expected
    assert (shapes[0] == (1, len(SYSTEM) - 1)) == (family not in HYBRID), "the prefix is computed alone, once"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4_text", {"head_dim": 8, "vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8}),
        ("afmoe", {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ],
)
def test_layers_of_several_widths_and_attention_that_is_viewed(family, settings):
    model = tiny_model(family, **settings)
    assert complete(model, PROMPTS, STOPS, max_new_tokens=4) == [stock(model, prompt, count=4) for prompt in PROMPTS]


@given(
    prompts=st.lists(st.lists(st.integers(40, 42), min_size=1, max_size=6), min_size=2, max_size=6),
    batch_size=st.integers(1, 4),
)
def test_a_reply_does_not_depend_on_the_other_rows(llama, prompts, batch_size):
    replies = complete(llama, prompts, STOPS, max_new_tokens=3, batch_size=batch_size)
    assert replies == [stock(llama, prompt, count=3) for prompt in prompts]


def test_each_token_is_computed_once_and_finished_rows_leave(monkeypatch):
    monkeypatch.setattr(drafts, "MOST_TOKENS", 0)
    model = tiny_model()
    shapes = watch(model)
    tails = [[60], [61, 62, 63], [70, 71], [80], [90], [100, 101]]
    replies = complete(model, [SYSTEM + tail for tail in tails * 2], STOPS, max_new_tokens=70, batch_size=4)
    assert replies[:6] == replies[6:]
    assert len({len(reply) for reply in replies}) > 2
    generated = sum(min(len(reply), 69) for reply in replies[:6])
    assert sum(shape.numel() for shape in shapes) == len(SYSTEM) + sum(map(len, tails)) + generated


def test_long_replies_outgrow_the_cache(llama):
    assert complete(llama, PROMPTS[:2], [], max_new_tokens=70) == [stock(llama, p, [999], 70) for p in PROMPTS[:2]]


@pytest.mark.parametrize("rows", [1, 5])
def test_the_models_own_generation_config_is_ignored_and_kept(rows):
    model = tiny_model()
    expected = [stock(model, prompt) for prompt in PROMPTS[:rows]]
    own = model.generation_config
    own.do_sample, own.temperature, own.repetition_penalty, own.suppress_tokens = True, 5.0, 3.0, expected[0][:1]
    assert complete(model.train(), PROMPTS[:rows], STOPS, max_new_tokens=8) == expected
    assert model.generation_config is own
    assert model.training


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_repetition_penalty_equals_the_stock_one(family):
    model = FAMILIES[family]()
    replies = complete(model, PROMPTS, STOPS, max_new_tokens=8, sampling=SamplingOptions(repetition_penalty=5))
    assert replies == [stock(model, prompt, repetition_penalty=5.0) for prompt in PROMPTS]


@pytest.mark.parametrize("rows", [1, 3])
def test_sampling_follows_its_seed_and_its_filters(llama, rows):
    def sample(**options):
        return complete(
            llama, [SYSTEM] * rows, [], max_new_tokens=6, sampling=SamplingOptions(temperature=1, **options)
        )

    state = torch.get_rng_state()
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert len(set(map(tuple, sample(seed=1)))) == rows
    assert torch.equal(state, torch.get_rng_state())
    assert sample(top_k=1) == sample(top_p=1e-6) == sample(min_p=1) == [stock(llama, SYSTEM, [999], 6)] * rows


def test_rope_that_follows_the_length_does_not_leak_between_rows():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    assert complete(model, PROMPTS, STOPS, max_new_tokens=4) == [stock(model, p, count=4) for p in PROMPTS]


def test_attention_sinks_take_the_stock_path():
    model = tiny_model("gpt_oss", head_dim=8, num_local_experts=2, num_experts_per_tok=1, sliding_window=6)
    assert complete(model, PROMPTS, STOPS, max_new_tokens=4) == [stock(model, p, count=4) for p in PROMPTS]


def test_a_reply_ends_with_the_context_and_a_full_context_is_refused():
    model = FAMILIES["gpt2"]()
    assert [len(reply) for reply in complete(model, [[40] * 510, [40] * 9], [], max_new_tokens=5)] == [2, 5]
    assert [was_cut_off(model, [40] * 510, [7] * length, 5) for length in (1, 2)] == [False, True]
    with pytest.raises(LoraFfnError, match="Prompt 2 has 512 tokens"):
        complete(model, [[40], [40] * 512], [], max_new_tokens=5)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_one_long_prompt_does_not_widen_the_short_ones(family, monkeypatch):
    model = (
        FAMILIES[family](max_position_embeddings=2048) if family in HYBRID else tiny_model(max_position_embeddings=2048)
    )
    short, long = [[40 + i, 50, 60] for i in range(40)], [[55] * 700]
    shapes, feed = watch(model), cache.SharedCache.feed

    def padded(self, spans, *rest):
        shapes.append(torch.Size([len(spans), max(span.slots for span in spans)]))
        return feed(self, spans, *rest)

    monkeypatch.setattr(cache.SharedCache, "feed", padded)

    def run(prompts):
        shapes.clear()
        return complete(model, prompts, [], max_new_tokens=3), sum(shape.numel() for shape in shapes)

    (first, short_cost), (second, long_cost) = run(short), run(long)
    assert run(short + long) == (first + second, short_cost + long_cost)
