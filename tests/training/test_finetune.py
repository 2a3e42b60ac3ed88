import json
import math
import sys
from unittest.mock import MagicMock

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from lora_ffn import LoraFfnError
from lora_ffn.cli import main
from lora_ffn.config.model import ModelOptions
from lora_ffn.model.load import load_model
from lora_ffn.runs.record import read_run
from lora_ffn.training.checkpoints import saved_steps
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.support import adapter_of, assert_identical, distance, log_of, sums

# These replies differ from the training rows', so that the held-out loss falls for a while and then rises.
OVERFITS = {"eval_data": [{"prompt": "?", "completion": "Zz"}], "lr": 0.1, "max_steps": 12, "eval_every": 1}


def test_stock_peft_gives_the_reported_held_out_loss(unbroken):
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(unbroken), AutoTokenizer.from_pretrained(unbroken)
    losses = []
    for row in sums(3, start=20):
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = tokenizer(row["completion"] + "<|im_end|>").input_ids
        logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none").tolist()
    results = read_run(unbroken).results
    assert results["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert results["eval_loss"] < results["eval_loss_before"]


def test_the_folder_has_a_log_a_curve_and_a_card_without_local_paths(unbroken, tiny_folder):
    first = json.loads((unbroken / "metrics.jsonl").read_text().splitlines()[0])
    assert list(first) == ["step", "loss", "lr", "grad_norm", "tokens", "seconds"]
    assert [line["step"] for line in log_of(unbroken)] == list(range(1, 10))
    assert (unbroken / "loss.png").read_bytes().startswith(b"\x89PNG")
    card = (unbroken / "README.md").read_text(encoding="utf-8")
    assert all(fact in card for fact in ("tiny-llama", "gate_up", "PeftModel.from_pretrained"))
    assert tiny_folder not in card


def test_the_seed_decides_the_adapter(train, unbroken):
    assert_identical(train("same").output, unbroken)
    assert distance(adapter_of(train("other", seed=1).output), adapter_of(unbroken)) > 0.1


def test_a_loaded_model_and_the_random_state_are_left_as_found(train, unbroken):
    model = tiny_model()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    structure, config, random_state = repr(model), model.config.to_dict(), torch.get_rng_state()
    for name, given in {"plain": model, "compiled": torch.compile(model, backend="eager")}.items():
        result = train(name, model=given, tokenizer=tiny_tokenizer(), samples=1, sample_tokens=2)
        assert_identical(result.output, unbroken)
    assert (repr(model), model.config.to_dict()) == (structure, config)
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("changes", [{"quantize": "nf4"}, {"dtype": "float16"}], ids=str)
def test_an_option_that_cannot_apply_to_a_loaded_model_is_refused(train, changes):
    with pytest.raises(LoraFfnError, match="loaded"):
        train(model=tiny_model(), tokenizer=tiny_tokenizer(), **changes)


def test_plain_text_trains_and_has_no_samples(train):
    result = train(data=[{"text": "one two"}], eval_data=[{"text": "two one"}], samples=3, max_steps=1)
    assert result.eval_loss is not None and result.samples == []


def test_less_than_one_batch_trains_and_no_held_out_share_means_no_evaluation(train):
    result = train(data=sums(2), eval_data=None, eval_fraction=0, samples=3, epochs=3)
    assert len(result.steps) == 3
    assert (result.eval_loss_before, result.eval_loss, result.samples) == (None, None, [])


def test_the_best_adapter_is_kept_and_patience_ends_the_run(train):
    last = train("last", keep="last", save_every=1, keep_checkpoints=12, **OVERFITS)
    losses = [step.eval_loss for step in last.steps]
    best = losses.index(min(losses)) + 1
    assert best < 10 and last.eval_loss == losses[-1]

    result = train("best", save_every=1, keep_checkpoints=1, **OVERFITS)
    assert (result.kept_step, result.eval_loss) == (best, min(losses))
    assert distance(adapter_of(result.output), adapter_of(last.output / f"checkpoints/step-{best}")) == 0
    assert saved_steps(result.output) == [best, 12]

    impatient = train("impatient", patience=2, **OVERFITS)
    end = next(n for n in range(3, 13) if min(losses[n - 2 : n]) >= min(losses[: n - 2]))
    assert impatient.stopped_early and len(impatient.steps) == end


def test_a_damaged_best_checkpoint_costs_only_itself(train, tmp_path, caplog):
    def damage(step):
        for path in tmp_path.glob("run/checkpoints/*/adapter_model.safetensors"):
            path.write_bytes(b"")

    assert train(on_step=damage, **OVERFITS).kept_step == 12
    assert "keeping the last step's adapter" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "gate"}, "--strategy"),
        ({"rank": 0}, "--rank"),
        ({"model": "./no/such/model"}, "no/such/model"),
        ({"data": "missing.jsonl"}, "missing.jsonl"),
        ({"prompt_column": "question", "completion_column": "completion"}, "question"),
        ({"patience": 2}, "--eval-every"),
        ({"eval_every": 2, "eval_data": None, "eval_fraction": 0}, "held-out rows"),
        ({"resume": True, "overwrite": True}, "only one"),
        ({"report_to": "wandb"}, "pip install wandb"),
        ({}, "GiB free"),
    ],
)
def test_bad_requests_fail_before_weights_load_and_leave_nothing(train, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr("lora_ffn.training.job.load_base_model", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.setattr("lora_ffn.engine.memory.free_memory", lambda _: 1000)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(LoraFfnError, match=message):
        train(**changes)
    assert not list(tmp_path.iterdir())


def test_the_command_shows_plan_progress_and_outcome_as_plain_text(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"[/bold] \x1b[2J {i}", "completion": ":smile:"} for i in range(10)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--data", "rows.jsonl", "--max-steps", "2", "--sample-tokens", "3", "--dtype", "float32"]
    capsys.readouterr()
    main(["train", "--model", tiny_folder, "--output", "my run", *flags])
    shown = "".join(capsys.readouterr())
    facts = ["silu", "gate_proj", "2 · 2 · 16 · (32 + 48) = 5,120", "9 to train on, 1 held out", "Engine", "step 2/2"]
    facts += ["before", r"[/bold] \x1b[2J", ":smile:", "Before", "After", "lora-ffn chat", "my run"]
    assert [fact for fact in facts if fact not in shown] == []
    assert "\x1b" not in shown and "\r" not in shown and "demo" not in shown


def test_a_terminal_gets_a_bar_and_the_demo_data_is_announced(train, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(data=None, eval_data=None, eval_fraction=0, max_steps=1, quiet=False)
    shown = capsys.readouterr().out
    assert "━" in shown and "tokens/s" in shown and "demo task" in shown


def test_trackers_and_the_callback_get_every_step(train, monkeypatch):
    services = {name: MagicMock(__spec__=name) for name in ("wandb", "mlflow")}
    services["wandb"].run = services["mlflow"].active_run.return_value = None
    services["mlflow"].utils.validation.configure_mock(MAX_PARAM_VAL_LENGTH=500, MAX_PARAMS_TAGS_PER_BATCH=100)
    for name, service in services.items():
        monkeypatch.setitem(sys.modules, name, service)
    seen = []
    result = train(max_steps=3, report_to=["tensorboard", *services], on_step=seen.append, system="private")
    losses = [step.loss for step in result.steps]
    assert seen == result.steps and all(map(math.isfinite, losses))
    events = EventAccumulator(str(result.output / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses)
    for log in (services["wandb"].init().log, services["mlflow"].log_metrics):
        assert [(call.kwargs["step"], call.args[0]["loss"]) for call in log.call_args_list] == [*enumerate(losses, 1)]
    assert "private" not in str(services["wandb"].init().config.update.call_args.args[0].values())


def test_a_model_loaded_in_4_bits_is_recorded_as_such(tiny_folder, train):
    model = load_model(ModelOptions(model=tiny_folder, quantize="nf4", dtype="float32"))
    result = train(model=model, max_steps=1)
    assert read_run(result.output).settings["quantize"] == "nf4"


def test_sample_answers_are_whole(train, capsys):
    row = {"prompt": "Go", "completion": "ab" * 200}
    (sample,) = train(data=[row], eval_data=[row], samples=1, max_steps=1, quiet=False).samples
    assert not sample.after.endswith("…") or len(sample.after) > len(row["completion"])
    assert row["completion"] in capsys.readouterr().out


def test_a_rambling_answer_is_cut_sooner_before_training_than_after(train, monkeypatch):
    limits = []

    def complete(model, prompts, stop_ids, max_new_tokens):
        limits.append(max_new_tokens)
        return [[5]] * len(prompts)

    monkeypatch.setattr("lora_ffn.generation.samples.complete", complete)
    for name, completion in (("short", "a"), ("long", "ab" * 100)):
        row = {"prompt": "Go", "completion": completion}
        train(name, data=[row], eval_data=[row], samples=1, max_steps=1)
    assert limits == [64, 256, 400, 400]
