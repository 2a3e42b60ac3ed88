import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lora_ffn.config.study import VerdictOptions
from lora_ffn.studies.statistics import paired_differences
from lora_ffn.studies.verdict import judge


def simulated(rng, means, seeds=3, rows=40, seed_noise=0.01, row_noise=0.01, noise=0.01):
    """Scores [variants, seeds, rows]. Some rows and seeds are hard for all variants, and some for one."""
    variants = len(means)
    return (
        np.reshape(means, (-1, 1, 1))
        + rng.normal(size=(seeds, 1)) * 0.05
        + rng.normal(size=rows) * 0.3
        + rng.normal(size=(variants, seeds, 1)) * np.reshape(seed_noise, (-1, 1, 1))
        + rng.normal(size=(variants, 1, rows)) * row_noise
        + rng.normal(size=(variants, seeds, rows)) * noise
    )


def verdict(table, metric="loss", costs=None, **options):
    """Variants are named a, b, c... and each costs more than the one before."""
    names = "abcde"[: len(table)]
    costs = dict(zip(names, costs or range(1, len(table) + 1), strict=True))
    return judge(dict(zip(names, table, strict=True)), costs, metric, VerdictOptions(**options))


def test_one_seed_gives_the_paired_t_interval():
    table = simulated(np.random.default_rng(0), [1, 1.1], seeds=1)
    expected = stats.ttest_rel(table[0, 0], table[1, 0]).confidence_interval(0.9)
    found = paired_differences(table, 0.9)
    assert (found.low[0, 1], found.high[0, 1]) == pytest.approx(expected)


def test_rows_that_all_agree_give_the_paired_t_interval_over_seeds():
    table = simulated(np.random.default_rng(0), [1, 1.1], seeds=4, row_noise=0, noise=0)
    expected = stats.ttest_rel(table[0].mean(axis=1), table[1].mean(axis=1)).confidence_interval(0.95)
    found = paired_differences(table, 0.95)
    assert (found.low[0, 1], found.high[0, 1]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("variants", "seeds", "noises"),
    [
        (3, 3, {}),
        (3, 2, {"seed_noise": 0.1}),
        (5, 3, {"seed_noise": 0.1}),
        (3, 5, {"row_noise": 0.5}),
        (5, 3, {"seed_noise": [0.3, 0, 0, 0, 0]}),
        (5, 3, {"seed_noise": [0, 0, 0, 0.1, 0.1]}),
    ],
)
def test_without_a_true_difference_few_studies_find_one(variants, seeds, noises):
    rng = np.random.default_rng(0)
    verdicts = [verdict(simulated(rng, [1] * variants, seeds, **noises)) for _ in range(1000)]
    any_difference = [any(d.low > 0 or d.high < 0 for d in v.differences) for v in verdicts]
    any_claim = [v.kind == "winner" or (v.kind == "good_enough" and v.variant != "a") for v in verdicts]
    assert np.mean(any_claim) <= np.mean(any_difference) <= 0.05


def test_right_or_wrong_answers_find_few_false_winners():
    rng = np.random.default_rng(0)
    studies = (rng.random((3, 3, 100)) < rng.beta(0.5, 0.3, 100) + rng.normal(0, 0.05, (3, 3, 1)) for _ in range(500))
    assert np.mean([verdict(table.astype(float), "exact_match").kind == "winner" for table in studies]) <= 0.05


def test_a_real_lead_is_found():
    rng = np.random.default_rng(0)
    verdicts = [verdict(simulated(rng, [1.2, 1.15, 1.0])) for _ in range(100)]
    assert sum((v.kind, v.variant) == ("winner", "c") for v in verdicts) >= 90


@pytest.mark.parametrize(
    ("means", "options", "expected"),
    [
        ([1.3, 1.02, 1.0], {}, ("good_enough", "b")),
        ([1.3, 1.02, 1.0], {"margin": 0.005}, ("winner", "c")),
        ([1.0, 1.0, 1.0], {}, ("good_enough", "a")),
        ([1.0, 1.0, 1.3], {"metric": "bleu"}, ("winner", "c")),
        ([1.3, 1.0, 1.3], {"metric": "edits", "lower_is_better": True}, ("winner", "b")),
        ([1.03, 1.0, 1.3], {"costs": [1, 1, 1]}, ("winner", "b")),
    ],
)
def test_the_cheapest_within_the_margin_is_recommended(means, options, expected):
    found = verdict(simulated(np.random.default_rng(0), means, seeds=5, seed_noise=0.005), **options)
    assert (found.kind, found.variant) == expected
    assert found.sentence.startswith(f"Use {expected[1]} ")


def test_noisy_seeds_are_too_thin_however_many_rows_agree():
    found = verdict(simulated(np.random.default_rng(0), [1.1, 1.0], rows=5000, seed_noise=0.2))
    assert found.kind == "too_thin"


@pytest.mark.parametrize("shape", [{"seeds": 1}, {"rows": 1}])
def test_one_seed_or_one_row_never_decides(shape):
    found = verdict(simulated(np.random.default_rng(0), [2.0, 1.0], **shape))
    assert (found.kind, found.variant) == ("too_thin", "b")
    assert "too thin" in found.sentence


@given(st.integers(0, 1000), st.integers(2, 5), st.integers(1, 4))
def test_what_all_variants_share_does_not_move_the_intervals(seed, variants, seeds):
    rng = np.random.default_rng(seed)
    table = simulated(rng, [1] * variants, seeds)
    plain, shifted = paired_differences(table, 0.95), paired_differences(table + rng.normal(size=table.shape[1:]), 0.95)
    np.testing.assert_allclose(shifted.low, plain.low, atol=1e-9)
    np.testing.assert_allclose(plain.low, -plain.high.T, atol=1e-9)
