import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lora_ffn.config.study import VerdictOptions
from lora_ffn.studies.standings import Standings, add_seeds
from lora_ffn.studies.statistics import Differences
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


def standings(table, metric="loss", costs=None, **options):
    """Of a study that adds seeds from `table` as it needs them. Variants a, b, c... each cost more than the last."""
    names, chosen = list("abcdefg"[: len(table)]), VerdictOptions(**options)
    costs = dict(zip(names, costs or range(1, len(table) + 1), strict=True))

    def run(counts):
        scores = {name: own[: counts[name]] for name, own in zip(names, table, strict=True)}
        return Standings.of(scores, costs, metric, chosen)

    return add_seeds(names, chosen, run)


def verdict(table, metric="loss", **options):
    """Of a study that runs all of the table's seeds."""
    return judge(standings(table, metric, seeds=list(range(table.shape[1])), **options), metric)


def test_one_seed_gives_the_paired_t_interval():
    table = simulated(np.random.default_rng(0), [1, 1.1], seeds=1)
    [found] = verdict(table, confidence=0.9).differences
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(table[0, 0], table[1, 0]).confidence_interval(0.9))


def test_rows_that_all_agree_give_the_paired_t_interval_over_seeds():
    table = simulated(np.random.default_rng(0), [1, 1.1], seeds=4, row_noise=0, noise=0)
    [found] = verdict(table).differences
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(*table.mean(axis=2)).confidence_interval(0.95))


def test_variants_that_are_alike_share_the_error_term_of_a_two_way_analysis_of_variance():
    cells = np.eye(3) + np.array([0.0, 5.0, 2.0])  # the residuals' mean square is 2 / 4
    expected = stats.t.isf(0.05 * 2 / 3 / 3 / 2, 4) * np.sqrt(2 * 0.5 / 3)
    assert Differences.of(cells[..., None].repeat(9, axis=2)).half_widths(0.95)[0, 1] == pytest.approx(expected)


def unstable(rng):
    """One trial, of any variant, is ruined."""
    table = simulated(rng, [1] * 3, 5)
    table[rng.integers(3), rng.integers(5)] += 1
    return table


def right_or_wrong(rng):
    return (rng.random((3, 5, 100)) < rng.beta(0.5, 0.3, 100) + rng.normal(0, 0.05, (3, 5, 1))).astype(float)


def alike(variants, **noises):
    return lambda rng: simulated(rng, [1] * variants, 5, **noises)


NO_DIFFERENCE = {
    "steady": alike(3),
    "two variants": alike(2, seed_noise=0.1),
    "noisy seeds": alike(5, seed_noise=0.1),
    "noisy rows": alike(3, row_noise=0.5),
    "one noisy variant": alike(4, seed_noise=[0.01, 0.01, 0.01, 0.15]),
    "the only noisy variant": alike(5, seed_noise=[0.3, 0, 0, 0, 0]),
    "two noisy variants": alike(5, seed_noise=[0, 0, 0, 0.1, 0.1]),
    "one unstable seed": unstable,
    "right or wrong answers": right_or_wrong,
}


@pytest.mark.parametrize(
    ("case", "seeds"),
    [(case, []) for case in NO_DIFFERENCE]
    + [("noisy seeds", [0, 1]), ("the only noisy variant", [0, 1, 2]), ("two noisy variants", [0, 1, 2])],
)
def test_without_a_true_difference_few_studies_find_one(case, seeds):
    rng = np.random.default_rng(0)
    # With no margin, only a false difference gives a pick.
    studies = [standings(NO_DIFFERENCE[case](rng), seeds=seeds, margin=0) for _ in range(500)]
    any_claim = [study.pick is not None and study.pick > 0 for study in studies]
    assert np.mean(any_claim) <= np.mean([study.beats.any() for study in studies]) <= 0.05


def test_many_seeds_do_not_let_steady_variants_narrow_the_intervals_of_noisy_ones():
    rng, noises = np.random.default_rng(0), [0.1] * 6 + [0.02] * 6
    tables = (simulated(rng, [1] * 12, 60, 2, noises, row_noise=0, noise=0) for _ in range(500))
    assert np.mean([(found.mean > found.half_widths(0.95)).any() for found in map(Differences.of, tables)]) <= 0.05


def test_further_seeds_go_only_to_the_close_call():
    rng = np.random.default_rng(0)
    found = standings(simulated(rng, [1.05, 1.0, 3.0], 5, seed_noise=0.02))
    assert found.differences.seeds.diagonal().tolist() == [5, 5, 2]


def test_a_study_whose_rows_cannot_decide_stops_at_three_seeds_and_asks_for_rows():
    table = simulated(np.random.default_rng(0), [1, 1, 1], 5, row_noise=0.5)
    found = standings(table)
    assert found.differences.seeds.diagonal().tolist() == [3, 3, 3]
    assert judge(found, "loss").needed.row_multiple > 1
    assert standings(table, min_seeds=5).differences.seeds.min() == 5


def test_giving_up_costs_next_to_no_verdicts(monkeypatch):
    def verdicts():
        return sum(standings(table, max_seeds=20).pick is not None for table in tables)

    rng = np.random.default_rng(0)
    tables = [simulated(rng, [1] * 3, 20, 100, seed_noise=0.003, noise=0.3) for _ in range(60)]
    with_the_stop = verdicts()
    monkeypatch.setattr(Standings, "is_futile", False)
    assert with_the_stop >= 0.9 * verdicts() >= 10


def test_the_variances_projected_from_few_seeds_or_rows_are_those_that_more_give():
    table = simulated(np.random.default_rng(0), [1, 1], 2000, 2000, seed_noise=0.3, row_noise=0.3, noise=0.5)
    whole = Differences.of(table)
    few_seeds, few_rows = (Differences.of(part).extended(2000, 2000) for part in (table[:, :3], table[..., :3]))
    assert few_seeds.row_variance == pytest.approx(whole.row_variance, rel=0.2)
    assert few_rows.seed_variance == pytest.approx(whole.seed_variance, rel=0.2)


@pytest.mark.parametrize("metric", ["loss", "bleu"])
def test_a_thin_verdict_says_how_much_better_another_variant_may_be(metric):
    found = verdict(simulated(np.random.default_rng(0), [1, 1.02, 1.04], row_noise=0.5), metric)
    own = [pair for pair in found.differences if pair.first == found.variant]
    bound = max(pair.high if metric == "loss" else -pair.low for pair in own)
    assert f"no other is better by more than {bound:.2g}" in found.sentence


def test_a_clear_study_stops_at_two_seeds():
    found = standings(simulated(np.random.default_rng(0), [2.0, 1.0, 3.0], 5))
    assert (found.pick, found.differences.seeds.max()) == (1, 2)


def test_a_difference_is_over_the_seeds_that_both_variants_have():
    table = simulated(np.random.default_rng(0), [1, 1.1, 1.2], 5)
    table[:, 2:] -= 1  # easy seeds, which the best variant lacks
    found = Standings.of(
        {"a": table[0, :2], "b": table[1], "c": table[2]}, dict.fromkeys("abc", 1), "loss", VerdictOptions()
    )
    assert found.order == [0, 1, 2]
    assert found.lead[0, 1] == pytest.approx((table[1, :2] - table[0, :2]).mean())
    assert found.lead[1, 2] == pytest.approx((table[2] - table[1]).mean())


@pytest.mark.parametrize(("noises", "lacks_rows"), [({"seed_noise": 0.025}, False), ({"row_noise": 0.2}, True)])
def test_the_evidence_that_a_thin_verdict_asks_for_usually_settles_it(noises, lacks_rows):
    rng, settled, multiples = np.random.default_rng(0), [], []
    for _ in range(40):
        table = simulated(rng, [1, 1.02, 1.02], 30, 20 * 32, **noises)
        thin = judge(standings(table[..., :20], max_seeds=3), "loss")
        if (needed := thin.needed) and needed.seeds <= 30:
            assert f"about {needed.seeds} seeds" in thin.sentence
            multiples.append(needed.row_multiple)
            settled.append(standings(table[..., : 20 * needed.row_multiple], max_seeds=needed.seeds).pick is not None)
    assert len(settled) >= 20 and np.mean(settled) >= 0.5
    assert (np.median(multiples) > 1) == lacks_rows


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
    plain, shifted = Differences.of(table), Differences.of(table + rng.normal(size=table.shape[1:]))
    np.testing.assert_allclose(shifted.mean, -plain.mean.T, atol=1e-9)
    np.testing.assert_allclose(shifted.half_widths(0.95), plain.half_widths(0.95).T, atol=1e-6)
