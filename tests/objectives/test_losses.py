"""Each preference loss and its gradient, step after step, against TRL or against its paper's formula on stock PEFT."""

import math
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer

from lora_ffn import TrainConfig
from lora_ffn.distributed.world import World
from lora_ffn.engine.quantize import quantize_int8
from lora_ffn.loading.arguments import Given
from lora_ffn.objectives.orpo import orpo as orpo_loss
from lora_ffn.objectives.pairs import Coefficients, Side
from lora_ffn.training.job import open_trainer, plan_job
from tests.objectives.support import TOKENIZER, labelled, pairs, rendered, reply_logprobs, rows_for
from tests.tiny import tiny_model

LR = 5e-3
# Two steps an epoch, so the third finds its reference stored.
PLAIN = {"optimizer": "adamw", "lr": LR, "schedule": "constant", "max_grad_norm": 0, "shuffle": False}
PLAIN |= {"batch_size": 3, "max_steps": 3, "eval_fraction": 0}


@contextmanager
def trainer_for(rows, model=None, **options):
    model = model or tiny_model()
    job = plan_job(TrainConfig(**PLAIN | options), World(torch.device("cpu")), Given(model, TOKENIZER, rows))
    with open_trainer(job, model) as (trainer, _):
        yield trainer


def gradient_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def our_steps(rows, **options):
    gradients = []
    with trainer_for(rows, **options) as trainer:
        trainer.optimizer.register_step_pre_hook(lambda *_: gradients.append(gradient_of(trainer.model)))
        return [trainer.step() for _ in range(3)], gradients


def assert_same_steps(steps, gradients, losses, expected):
    assert [step.loss for step in steps] == pytest.approx(losses, rel=1e-4)
    assert abs(losses[2] - losses[0]) > 0.01, "so that the policy has left its reference"
    for found, wanted in zip(gradients, expected, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"objective": "dpo"}, {}),
        ({"objective": "ipo", "beta": 0.3}, {"loss_type": ["ipo"], "beta": 0.3}),
        ({"sft_weight": 0.5, "micro_batch_tokens": 20}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
    ids=["dpo", "ipo", "dpo with a supervised term, a side a pass"],
)
def test_steps_equal_trls(start, tmp_path, options, theirs):
    logs, expected = [], []

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            expected.append(gradient_of(model))

        def on_log(self, *_, **event):
            logs.append(dict(event["logs"]))

    theirs |= {"learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 3}
    theirs |= {"per_device_train_batch_size": 3, "train_sampling_strategy": "sequential", "logging_steps": 1}
    config = DPOConfig(tmp_path, use_cpu=True, bf16=False, save_strategy="no", disable_tqdm=True, **theirs)
    data = Dataset.from_list([row | {"prompt": rendered(row["prompt"])} for row in pairs(6)])
    model = PeftModel.from_pretrained(tiny_model(), start, is_trainable=True)
    DPOTrainer(model, args=config, train_dataset=data, processing_class=TOKENIZER, callbacks=[Recorder()]).train()

    steps, gradients = our_steps(pairs(6), init_adapter=start, **options)
    assert_same_steps(steps, gradients, [float(log["loss"]) for log in logs[:3]], expected)
    names = {"reward_accuracy": "rewards/accuracies", "reward_margin": "rewards/margins"}
    names |= {f"{side}_logprob": f"logps/{side}" for side in ("chosen", "rejected")}
    names |= {f"{side}_reward": f"rewards/{side}" for side in ("chosen", "rejected")}
    assert steps[2].metrics == pytest.approx({ours: float(logs[2][name]) for ours, name in names.items()}, abs=1e-4)


def sides(model, rows):
    return [[reply_logprobs(model, row["prompt"], row[side]) for row in rows] for side in ("chosen", "rejected")]


def simpo(model, _, rows):
    chosen, rejected = (torch.stack([tokens.mean() for tokens in side]) for side in sides(model, rows))
    return -torch.sigmoid(2 * chosen - 2 * rejected - 0.5).log().mean()


def orpo(model, _, rows):
    found = sides(model, rows)
    p, q = (torch.stack([tokens.mean().exp() for tokens in side]) for side in found)
    return -torch.cat(found[0]).mean() - 0.1 * torch.sigmoid(((p / (1 - p)) / (q / (1 - q))).log()).log().mean()


def kto(model, reference, rows):
    def log_ratios(replies):
        texts = [(row["prompt"], other["completion"]) for row, other in zip(rows, replies, strict=True)]
        return torch.stack([(reply_logprobs(model, *t) - reply_logprobs(reference, *t)).sum() for t in texts])

    z = log_ratios(rows[-1:] + rows[:-1]).mean().clamp(min=0).detach()
    good, r = torch.tensor([row["label"] for row in rows]), log_ratios(rows)
    return torch.where(good, 1 - torch.sigmoid(0.1 * (r - z)), 1.5 * (1 - torch.sigmoid(0.1 * (z - r)))).mean()


@pytest.mark.parametrize("formula", [simpo, orpo, kto], ids=lambda formula: formula.__name__)
def test_steps_equal_the_papers_formula_on_stock_peft(start, formula):
    model, reference = (PeftModel.from_pretrained(tiny_model(), start, is_trainable=own) for own in (True, False))
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0)
    rows, losses, expected = rows_for(formula.__name__, 6), [], []
    for part in (rows[:3], rows[3:], rows[:3]):
        (loss := formula(model, reference, part)).backward()
        losses.append(loss.item())
        expected.append(gradient_of(model))
        optimizer.step()
        optimizer.zero_grad()
    own = {"bad_weight": 1.5} if formula is kto else {}
    steps, gradients = our_steps(rows, init_adapter=start, objective=formula.__name__, **own)
    assert_same_steps(steps, gradients, losses, expected)
    assert formula is not kto or steps[2].metrics["kl"] > 0.1, "so that the estimate is tested"


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("continues", [False, True])
def test_in_bfloat16_the_first_loss_is_ln_2_and_stays_near_it_until_the_adapter_moves(start, continues, int8):
    options, model = {"init_adapter": start if continues else None, "lr": 1e-12}, tiny_model().bfloat16()
    if int8:
        quantize_int8(model, torch.device("cpu"))
    with trainer_for(pairs(6), model, **options) as trainer:
        assert trainer.step().loss == pytest.approx(math.log(2), abs=1e-6)
        assert [trainer.step().loss, trainer.step().loss] == pytest.approx([math.log(2)] * 2, abs=2e-3)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_models_own_dropout_is_off_as_it_is_in_the_reference(objective):
    with trainer_for(rows_for(objective, 6), tiny_model(attention_dropout=0.5), lr=1e-12) as trainer:
        assert [trainer.step().metrics["chosen_reward"] for _ in range(2)] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"engine": "plain"}, {"dora": True}], ids=str)
def test_the_reference_is_the_base_and_never_the_policy(options):
    with trainer_for(pairs(3), **options) as trainer:
        *_, last = (trainer.step() for _ in range(3))
    for name, side in zip(("chosen", "rejected"), sides(tiny_model(), pairs(3)), strict=True):
        reference = last.metrics[f"{name}_logprob"] - last.metrics[f"{name}_reward"] / 0.1
        assert reference == pytest.approx(torch.cat(side).sum().item() / 3, rel=1e-5)
    assert last.metrics["reward_margin"] > 0.1 and last.loss < 0.65


def test_a_prompt_is_computed_once_for_each_model_and_the_reference_once_a_run(start):
    rows, passes = [row | {"prompt": row["prompt"] + "#" * 50} for row in pairs(6)], []
    with trainer_for(rows, init_adapter=start, shuffle=True, max_steps=8) as trainer:
        mark = TOKENIZER.convert_tokens_to_ids("#")
        trainer.model.get_input_embeddings().register_forward_hook(
            lambda _, ids, out: passes.append((torch.is_grad_enabled(), int((ids[0] == mark).sum())))
        )
        for _ in range(8):
            trainer.step()
    computed = [sum(count for trains, count in passes if trains == kind) for kind in (True, False)]
    assert computed == [4 * 6 * 50, 6 * 50]


def test_there_is_no_second_model_no_full_logits_and_a_large_pair_takes_a_side_a_pass(start):
    rows, shapes = [{"prompt": "q", "chosen": "x" * 100, "rejected": "y" * 100}], []
    with trainer_for(rows, init_adapter=start, micro_batch_tokens=128) as trainer:
        for module in (trainer.model.get_input_embeddings(), trainer.model.get_output_embeddings()):
            module.register_forward_hook(lambda _, inputs, out: shapes.append(out.shape))
        trainer.step(), trainer.step()
        copied = sum(map(torch.numel, trainer.reference.start.values()))
        assert copied == sum(map(torch.numel, trainer.adapter().values()))
    assert max(shape[1] for shape in shapes) <= 128 and 264 not in {shape[2] for shape in shapes}


def test_orpo_is_finite_for_a_reply_that_is_certain():
    logprobs = torch.zeros(2, requires_grad=True)
    (loss := orpo_loss(*(Side(own, 3, None) for own in logprobs), Coefficients(0.1, 1, 0, 0))).backward()
    assert loss.item() == pytest.approx(0.1 * math.log(2)) and logprobs.grad.isfinite().all()


def test_kto_takes_a_step_of_one_row_and_keeps_mismatched_rows_within_the_context():
    rows = labelled(3)
    rows[0]["prompt"], rows[1]["completion"] = "q" * 480, "a" * 480
    with trainer_for([rows[1], rows[0], rows[2]], batch_size=2) as trainer:
        trainer.policy.logprobs = spy = Mock(wraps=trainer.policy.logprobs)
        steps = [trainer.step() for _ in range(3)]
    lengths = [len(example.input_ids) for call in spy.call_args_list for example in call.args[0]]
    assert max(lengths) == 512 and steps[1].metrics["kl"] == 0
