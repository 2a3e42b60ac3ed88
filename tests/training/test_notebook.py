"""Frames, mixtures and results, as a notebook uses them."""

import base64
import json
from dataclasses import replace

import pandas as pd
import pytest

import lora_ffn
from lora_ffn.cli.flags import parse
from lora_ffn.config.peers import _THEIRS
from lora_ffn.training.results import Sample
from tests.training.support import sums

TABLES = [sums(12), [{"prompt": f"say {i}", "completion": "some other words"} for i in range(5)]]


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for name, rows in zip("ab", TABLES, strict=True):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mixture = {"data": sorted(folder.glob("*.jsonl")), "data_weights": [1, 1], "eval_data": None, "eval_fraction": 0.3}
    return lora_ffn.finetune(**options | mixture | {"max_steps": 2}, output=folder / "run", quiet=True)


def test_each_sources_held_out_loss_is_that_of_its_rows_alone(run):
    whole = lora_ffn.evaluate(run, base=False, dtype="float32")
    assert whole.totals["loss"] == pytest.approx(run.eval_loss)
    held_out = {row.prompt for row in whole.scores.losses}
    for number, rows in enumerate(TABLES, 1):
        frame = pd.DataFrame([row for row in rows if row["prompt"] in held_out])
        alone, name = lora_ffn.evaluate(run, data=frame, metrics="loss", dtype="float32"), f"loss/{number}"
        assert [run.held_out[name], whole.totals[name]] == pytest.approx([alone.totals["loss"]] * 2)
        assert run.held_out_before[name] == pytest.approx(alone.base.totals["loss"])


def test_a_result_goes_wherever_its_folder_does(run, train, tmp_path):
    frame = pd.DataFrame(sums(3))
    pairs = frame.rename(columns={"completion": "chosen"}).assign(rejected="no")
    preferred = train(data=pairs, eval_data=pairs, init_adapter=run, max_steps=1)
    assert list(lora_ffn.evaluate(run, preferred, data=frame).totals) == [str(run.output), str(preferred.output)]
    assert len(lora_ffn.generate(run, data=frame, max_new_tokens=1)) == 3
    assert lora_ffn.merge(run, tmp_path / "merged").matrices == 4
    assert lora_ffn.load(run).record.results["eval_loss"] == run.eval_loss
    assert "reward accuracy" in preferred._repr_html_()


def test_a_result_shows_its_summary_and_curve_and_its_text_stays_text(run):
    page = replace(run, samples=[Sample("<script>", "", "<b>", "a & b")])._repr_html_()
    assert f"{run.eval_loss:.4f} after" in page and f"{run.held_out['loss/2']:.4f} after" in page
    assert base64.b64encode((run.output / "loss.png").read_bytes()).decode() in page
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


@pytest.mark.parametrize(("theirs", "ours"), [("learning_rate", "lr"), ("num_train_epochs", "epochs"), ("r", "rank")])
def test_a_peers_name_for_an_option_gets_ours(theirs, ours):
    with pytest.raises(lora_ffn.LoraFfnError, match=f'Here it is "{ours}"'):
        lora_ffn.finetune(**{theirs: 1})
    with pytest.raises(lora_ffn.LoraFfnError, match=f"Here it is --{ours}"):
        parse(lora_ffn.TrainConfig, [f"--{theirs}=1"], "train")


def test_hints_name_options_that_exist():
    assert _THEIRS.keys() <= lora_ffn.TrainConfig.model_fields.keys()
