import csv
import json
import subprocess
import sys

import pytest
from transformers import LlamaConfig

from lora_ffn.adapters.attach import add_adapters
from lora_ffn.cli import main
from lora_ffn.errors import LoraFfnError
from lora_ffn.params.report import parameter_report
from lora_ffn.params.text import render
from tests.families import FAMILIES
from tests.tiny import tiny_model

LLAMA_1B = {"d_model": 2048, "d_ff": 8192, "num_layers": 16, "heads": 32, "tied": True}
LLAMA_3B = {"d_model": 3072, "d_ff": 8192, "num_layers": 28, "heads": 24, "tied": True}
LLAMA_8B = {"d_model": 4096, "d_ff": 14336, "num_layers": 32, "heads": 32, "tied": False}


def config_folder(folder, d_model, d_ff, num_layers, heads, tied):
    LlamaConfig(
        hidden_size=d_model,
        intermediate_size=d_ff,
        num_hidden_layers=num_layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
        tie_word_embeddings=tied,
    ).save_pretrained(folder)
    return folder


def output(capsys, *words):
    main(["params", *map(str, words)])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "strategy", "rank", "trainable", "total"),
    [
        (LLAMA_3B, "full", 10, 9_461_760, 3_212_749_824),  # PEFT's method comparison
        (LLAMA_8B, "all_linear", 8, 20_971_520, 8_051_232_768 - 20_971_520),  # a LLaMA-Factory log
        (LLAMA_1B, "full", 1, 491_520, None),  # tinker-cookbook
    ],
)
def test_published_counts_follow_from_the_config_and_from_bare_dimensions(
    shape, strategy, rank, trainable, total, tmp_path
):
    from_config = parameter_report(model=config_folder(tmp_path, **shape), rank=rank)
    bare = parameter_report(**shape, kv_heads=8, vocab_size=128256, rank=rank)
    assert from_config.strategies[strategy].trainable == bare.strategies[strategy].trainable == trainable
    assert from_config.total_parameters == bare.total_parameters == (total or bare.total_parameters)


def test_the_three_designs_of_a_block():
    ffn = parameter_report(d_model=4096, d_ff=16384).ffn
    assert [round(count / 1e6) for count in (ffn.classic, ffn.gated, ffn.gated_two_thirds)] == [134, 201, 134]


def test_formulas_and_equal_budgets():
    rows = parameter_report(d_model=576, d_ff=1536, num_layers=30, rank=12).strategies
    assert rows["full"].formula == "L · 3 · r · (d_model + d_ff)"
    assert rows["gate_up"].formula_with_numbers == "30 · 2 · 12 · (576 + 1536)"
    assert rows["minimal"].per_layer == 12 * (576 + 1536)
    assert [rows[name].rank_for_budget for name in ("full", "gate_up", "minimal")] == [8, 12, 24]


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_the_sizes_are_those_of_a_real_adapter(family, tmp_path):
    model = add_adapters(FAMILIES[family](), "minimal", rank=64)
    model.save_pretrained(tmp_path)
    row = parameter_report(model=model, rank=64).strategies["minimal"]
    assert row.stored == model.get_nb_trainable_parameters()[0]
    assert row.trainable == 2 * 64 * (32 + 48)
    assert row.file_bytes == pytest.approx((tmp_path / "adapter_model.safetensors").stat().st_size, rel=0.02)


def test_the_ffn_share_is_that_of_the_real_weights():
    model = tiny_model()
    ffn = sum(p.numel() for name, p in model.named_parameters() if ".mlp." in name)
    assert parameter_report(model=model).ffn.share == ffn / model.num_parameters()


def test_a_classic_model_reports_its_own_formula_and_why_gate_up_is_missing():
    report = parameter_report(model=FAMILIES["gpt2"]())
    assert report.strategies["full"].formula == "L · 2 · r · (d_model + d_ff)"
    assert "no gate" in report.unavailable["gate_up"]


@pytest.mark.parametrize(("family", "advised"), [("llama", True), ("gpt2", False)])
def test_gate_up_is_advised_only_where_there_is_a_gate(family, advised):
    assert ("Start with gate_up" in render(parameter_report(model=FAMILIES[family]()))) == advised


def test_the_peak_follows_length_dtype_and_quantisation(tmp_path):
    def row(**options):
        return parameter_report(model=config_folder(tmp_path, **LLAMA_8B), device="cuda", **options).rows[0]

    half, single, nf4 = row(dtype="float16"), row(dtype="float32"), row(dtype="float16", quantize="nf4")
    assert 2 * 8e9 < half.peak_bytes_checkpointed < half.peak_bytes < 4 * 8e9 < single.peak_bytes
    assert nf4.peak_bytes < row(dtype="float16", quantize="nf4", max_length=4096).peak_bytes
    assert nf4.peak_bytes_checkpointed < 16e9


def test_all_formats_give_the_same_counts(tiny_folder, capsys):
    words = ["--model", tiny_folder, "--rank", 4, 8]
    report = json.loads(output(capsys, *words, "--json"))
    assert report["total_parameters"] == tiny_model().num_parameters()
    assert report["strategies"]["full"]["trainable"] == 1920
    rows = csv.DictReader(output(capsys, *words, "--format", "csv").splitlines())
    assert [(row["rank"], row["trainable"]) for row in rows if row["strategy"] == "full"] == [
        ("4", "1920"),
        ("8", "3840"),
    ]
    assert "| full | 8 | 1,920 | 3,840 |" in output(capsys, *words, "--format", "markdown")
    assert "2 · 3 · 8 · (32 + 48) = 3,840" in output(capsys, *words)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d_model": 8}, "both --d-model and --d-ff"),
        ({"d_model": 8, "d_ff": 8, "model": "org/model"}, "not both"),
        ({"d_model": 8, "d_ff": 8, "rank": 0}, "--rank"),
        ({"d_model": 8, "d_ff": 8, "heads": 3}, "does not divide"),
        ({"d_model": 8, "d_ff": 8, "layers": "0-3"}, "out of range"),
    ],
)
def test_bad_dimensions_are_refused(options, message):
    with pytest.raises(LoraFfnError, match=message):
        parameter_report(**options)


def test_bare_dimensions_do_not_import_torch():
    script = (
        "import sys; from lora_ffn.cli import main; main(['params', '--d-model', '8', '--d-ff', '8']);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_strategy_that_training_refuses_is_not_counted():
    model = tiny_model("gpt_oss", head_dim=8, num_local_experts=4, num_experts_per_tok=2)
    report = parameter_report(model=model)
    assert set(report.unavailable) == {"minimal", "minimal_up"}
    for strategy, reason in report.unavailable.items():
        with pytest.raises(LoraFfnError) as refusal:
            add_adapters(model, strategy)
        assert str(refusal.value) == reason
