import copy
import json

import pytest
import torch
import torch.nn.functional as F

from lora_ffn.adapters.attach import add_adapters
from lora_ffn.cli import main
from lora_ffn.config.data import DataOptions
from lora_ffn.config.engine import EngineOptions
from lora_ffn.data.prepare import prepare
from lora_ffn.errors import LoraFfnError
from lora_ffn.inspection import neurons
from lora_ffn.inspection.inspect import inspect
from lora_ffn.training.finetune import finetune
from tests.families import FAMILIES
from tests.tiny import randomize_adapters, tiny_model, tiny_tokenizer


def inspected(model, rows, **options):
    return inspect(model=model, tokenizer=tiny_tokenizer(), data=rows[:3], **options)


@pytest.mark.parametrize("signal", ["hidden", "activation"])
@torch.no_grad()
def test_figures_follow_from_the_weights_and_the_blocks_input(rows, signal):
    model, inputs = tiny_model(hidden_act="relu"), []
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight[:5] = 0
    layer = inspected(model, rows, signal=signal, near_zero=0.05).layers[1]

    mlp.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0]))
    for (example,) in prepare(DataOptions(eval_fraction=0), tiny_tokenizer(), context_length=None, rows=rows[:3]).train:
        model(torch.tensor([example.input_ids]))
    x = torch.cat(inputs)
    gate = (x @ mlp.gate_proj.weight.T).relu()
    size = (gate * (x @ mlp.up_proj.weight.T) if signal == "hidden" else gate).abs()
    assert layer.base.zero == pytest.approx((size == 0).float().mean().item())
    assert layer.base.near_zero == pytest.approx((size < 0.05).float().mean().item())
    assert layer.base.never_fire == (gate.sum(0) == 0).sum() >= 5
    assert layer.base.top_mass == pytest.approx((size.sum(0).sort().values[-4:].sum() / size.sum()).item(), rel=1e-5)
    assert (layer.tuned, layer.update) == (None, {})


@pytest.mark.parametrize("family", ["llama", "mistral", "opt", "mixtral", "lfm2"])
def test_shared_tokens_count_once_for_each_row(rows, family, monkeypatch):
    model, options = FAMILIES[family](), {"system": "Answer in few words.", "near_zero": 0.05}
    shared = inspected(model, rows, **options)
    monkeypatch.setattr(neurons, "EngineOptions", lambda: EngineOptions(engine="plain"))
    for layer, alone in zip(shared.layers, inspected(model, rows, **options).layers, strict=True):
        assert vars(layer.base) == pytest.approx(vars(alone.base), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"strategy": "full"}),
        ("llama", {"strategy": "gate_up", "dora": True}),
        ("phi3", {"strategy": "full"}),
        ("gpt2", {"strategy": "full"}),
        ("opt", {"strategy": "down"}),
        ("mixtral", {"strategy": "full"}),
    ],
)
def test_base_and_tuned_are_the_bare_and_the_merged_model(rows, family, options):
    bare = FAMILIES[family]()
    tuned = randomize_adapters(add_adapters(copy.deepcopy(bare), rank=4, **options)).train()
    frozen = [parameter.requires_grad for parameter in tuned.parameters()]
    result = inspected(tuned, rows)
    assert tuned.training and frozen == [parameter.requires_grad for parameter in tuned.parameters()]
    assert not any(module._forward_hooks for module in tuned.modules())

    merged = tuned.merge_and_unload()
    for layer, before, after in zip(
        *(r.layers for r in (result, inspected(bare, rows), inspected(merged, rows))), strict=True
    ):
        assert vars(layer.base) == pytest.approx(vars(before.base))
        assert vars(layer.tuned) == pytest.approx(vars(after.base), abs=1e-3)
    assert result.layers[1].tuned != result.layers[1].base

    expected, new = [], merged.state_dict()
    for name, old in bare.state_dict().items():
        if not torch.equal(old, new[name]):
            parts = 2 if "gate_up" in name else 1
            halves = zip(old.chunk(parts, dim=-2), new[name].chunk(parts, dim=-2), strict=True)
            expected += [((b - a).norm() / a.norm()).item() for a, b in halves]
    assert [size for layer in result.layers for size in layer.update.values()] == pytest.approx(expected, rel=1e-4)


def test_the_curve_is_the_models_own_activation(rows):
    result = inspected(FAMILIES["gemma2"](), rows)
    x, y = torch.tensor(result.curve).T
    assert result.activation == "gelu_pytorch_tanh"
    torch.testing.assert_close(y, F.gelu(x, approximate="tanh"))


def test_the_command_shows_a_run_and_overwrites_nothing(tiny_folder, data_file, tmp_path, monkeypatch, capsys):
    run = finetune(model=tiny_folder, data=data_file, max_steps=2, samples=0, output=tmp_path / "run", quiet=True)
    files = {path: path.read_bytes() for path in run.output.iterdir() if path.is_file()}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inspect-1.png").write_text("mine")

    main(["inspect", "run"])
    assert "base → tuned" in capsys.readouterr().out
    assert (tmp_path / "inspect-2.png").read_bytes().startswith(b"\x89PNG")
    main(["inspect", "run", "--data", data_file, "--limit", "2", "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert (figures["rows"], [list(layer["update"]) for layer in figures["layers"]]) == (2, [["gate", "up"]] * 2)
    with pytest.raises(LoraFfnError, match="already exists"):
        inspect("run", output="inspect-1.png")
    assert (tmp_path / "inspect-1.png").read_text() == "mine"
    assert files == {path: path.read_bytes() for path in run.output.iterdir() if path.is_file()}
