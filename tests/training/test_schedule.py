import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from lora_ffn import TrainConfig
from lora_ffn.training.schedule import Schedule


@given(st.integers(1, 40), st.integers(1, 20), st.integers(0, 2**40), st.booleans())
def test_each_row_counts_once_an_epoch(rows, batch_size, seed, shuffle):
    schedule = Schedule(TrainConfig(epochs=2, batch_size=batch_size, seed=seed, shuffle=shuffle), rows)
    seen = [row for step in range(1, schedule.steps + 1) for row in schedule.rows(step)]
    assert sorted(seen[:rows]) == sorted(seen[rows:]) == list(range(rows))


def test_order_differs_by_epoch_and_seed_unless_shuffling_is_off():
    def order(step, **options):
        return Schedule(TrainConfig(batch_size=30, **options), 30).rows(step)

    assert order(1) != order(2) != order(1, seed=1)
    assert order(2, shuffle=False) == list(range(30))


@pytest.mark.parametrize(
    ("rows", "options", "steps"),
    [
        (300, {}, 3 * 19),
        (3000, {}, 2 * 188),
        (160_000, {}, 10_000),
        (32, {"max_steps": 50}, 50),
        (32, {"max_steps": 50, "epochs": 2}, 4),
        (160, {"epochs": 0.5}, 5),
        (3, {"epochs": 0.1}, 1),
    ],
)
def test_length_of_a_run(rows, options, steps):
    assert Schedule(TrainConfig(**options), rows).steps == steps


@pytest.mark.parametrize("name", ["cosine", "linear", "constant"])
def test_rate_rises_from_above_zero_then_follows_transformers(name):
    schedule = Schedule(TrainConfig(lr=1, schedule=name, warmup_steps=4, max_steps=20), 100)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    expected = get_scheduler(name.replace("constant", "constant_with_warmup"), optimizer, 4, 20).lr_lambdas[0]
    rates = [schedule.lr(step) for step in range(1, 21)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, *map(expected, range(4, 20))])
    assert min(rates) > 0


def test_a_constant_schedule_has_no_warm_up_unless_asked():
    assert Schedule(TrainConfig(schedule="constant", max_steps=100, lr=5e-4), 10).lr(1) == 5e-4
    assert Schedule(TrainConfig(max_steps=100, lr=5e-4), 10).lr(1) == pytest.approx(1e-4)
