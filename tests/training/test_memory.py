import gc
import weakref

import pytest
from transformers import LlamaForCausalLM

from lora_ffn import compare


def alternating(completions, **_):
    return [float(index % 2) for index, _ in enumerate(completions)]


@pytest.fixture
def loaded(monkeypatch):
    """An FFN matrix of each model that is loaded. In a real program, the garbage collector may not come for hours."""
    matrices, load = [], LlamaForCausalLM.from_pretrained

    def recording(*args, **kwargs):
        assert not any(matrix() for matrix in matrices), "two bases are in memory"
        model, report = load(*args, **kwargs)
        matrices.append(weakref.ref(model.model.layers[0].mlp.gate_proj))
        return model, report

    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", recording)
    gc.disable()
    yield matrices
    gc.enable()


@pytest.mark.parametrize("changes", [{}, {"quantize": "nf4"}, {"reward": alternating, "max_new_tokens": 2}])
def test_a_loop_of_runs_holds_one_base_at_a_time(train, loaded, changes):
    for name in ("first", "second"):
        train(name, max_steps=1, samples=1, **changes)
    assert len(loaded) == 2


def test_a_study_frees_its_base(options, loaded, tmp_path):
    compare(**options | {"max_steps": 1}, strategies="gate_up", seeds=0, output=tmp_path / "study", quiet=True)
    assert [matrix() for matrix in loaded] == [None]
