import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.studies.search import extra_steps, rank


def search(lrs, steps, loss):
    reached = {}

    def loss_at(lr, step):
        reached[lr] = step
        return loss(lr, step)

    return rank(lrs, steps, loss_at), reached


def test_three_rates_cost_one_run_more_than_one():
    ranked, reached = search([1, 2, 3], 60, lambda lr, step: abs(lr - 2.2))
    assert ranked == [2, 3, 1]
    assert reached == {1: 20, 2: 40, 3: 40}
    assert extra_steps(3, 60) == 60


def test_a_slow_starter_can_overtake():
    assert search([1, 2, 3], 60, lambda lr, step: -lr if step == 20 else lr)[0][0] == 2


def test_a_high_rate_that_spikes_early_and_is_noisy_until_the_decay_still_wins():
    def loss(lr, step):
        noise = 2 if step < 15 else 0.4 if step < 30 else 0
        return 3 - lr / 4 + (noise if lr == 3 else 0)

    assert search([1, 2, 3], 60, loss)[0][0] == 3


@pytest.mark.parametrize(("late", "winner"), [(0.8, 3), (1.1, 2)])
def test_a_higher_rate_that_trails_narrowly_runs_to_the_end(late, winner):
    ranked, reached = search([1, 2, 3], 60, lambda lr, step: {1: 2, 2: 1, 3: late if step == 60 else 1.02}[lr])
    assert (ranked[0], reached) == (winner, {1: 20, 2: 60, 3: 60})


def test_a_lone_rate_is_never_measured():
    assert search([1], 60, None) == ([1], {})


@given(st.lists(st.floats(0, 9) | st.just(math.inf), min_size=2, max_size=9), st.integers(1, 500))
def test_steady_losses_are_ranked_in_order_at_the_announced_cost(losses, steps):
    ranked, reached = search(range(len(losses)), steps, lambda lr, step: losses[lr])
    assert [losses[lr] for lr in ranked] == sorted(losses)
    spent = sum(reached[lr] for lr in ranked[1:]) - extra_steps(len(losses), steps)
    close = ranked[1] > ranked[0] and losses[ranked[1]] < 1.1 * losses[ranked[0]]
    assert spent == (steps // 3 if close else 0)
    assert max(reached.values()) <= steps
