from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.adapters import formulas
from lora_ffn.config.strategies import STRATEGIES
from lora_ffn.model.matrices import Matrix, Size


@st.composite
def models(draw):
    """Layers of differing widths, some fused and some with experts."""
    d_model, matrices = Size("d_model", draw(st.integers(1, 9))), []
    for layer in range(draw(st.integers(1, 4))):
        d_ff, experts = Size("d_ff", draw(st.integers(1, 9))), draw(st.integers(0, 3))
        inputs = draw(st.sampled_from([[("gate", "up")], [("gate",), ("up",)]]))
        matrices += [Matrix(layer, "in", roles, d_model, d_ff, experts) for roles in inputs]
        matrices += [Matrix(layer, "out", ("down",), d_ff, d_model, experts)]
        matrices += [Matrix(layer, "q", ("attention",), d_model, d_model)]
    return formulas.select(matrices, draw(st.sampled_from(list(STRATEGIES))))


@given(models(), st.integers(1, 64), st.booleans())
def test_the_formula_with_numbers_evaluates_to_the_count(targets, rank, dora):
    text = formulas.formula(targets, rank, dora=dora)
    assert eval(text.replace("·", "*")) == formulas.trainable_count(targets, rank, dora=dora)


@given(models(), st.integers(1, 10_000), st.booleans())
def test_the_rank_for_a_budget_is_the_largest_that_fits(targets, budget, dora):
    rank = formulas.rank_within(targets, budget, dora=dora)
    assert formulas.trainable_count(targets, rank + 1, dora=dora) > budget
    assert rank == 0 or formulas.trainable_count(targets, rank, dora=dora) <= budget
