"""Our second step's replies, given to TRL's GRPOTrainer on stock PEFT with the adapter that our first step left."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from tests.rewards.support import EOS, apt_to_stop

trl = pytest.importorskip("trl")

ROWS = [{"prompt": [{"role": "user", "content": "Say " + "a" * i}], "level": i} for i in range(3)]
WEIGHTS = [1.0, 0.3]


def by_ids(completion_ids, level, **_):
    """Equal in the first row's group. In the last one's it leaves some replies to no reward at all."""
    return [
        None if own == 2 and i % 3 == 0 else (sum(ids) % 5) * own
        for i, (ids, own) in enumerate(zip(completion_ids, level, strict=True))
    ]


def by_text(completions, level, **_):
    return [len(reply[0]["content"]) if own == 1 else None for reply, own in zip(completions, level, strict=True)]


class Recording(torch.optim.SGD):
    def step(self):
        self.seen = [(p.detach().clone(), p.grad.clone()) for p in self.param_groups[0]["params"]]
        super().step()


def trl_step(sampled, weights, folder, **settings):
    """The loss, the gradients and the log."""
    given = apt_to_stop()
    prompt_ids = [
        given["tokenizer"].apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        for prompt in sampled["prompts"]
    ]
    fixed = {"prompt_ids": prompt_ids, "completion_ids": sampled["completion_ids"], "logprobs": None}
    sizes = {"num_generations": 6, "per_device_train_batch_size": 18, "max_completion_length": 6}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.GRPOTrainer(
        given["model"],
        [by_ids, by_text],
        trl.GRPOConfig(folder, reward_weights=WEIGHTS, **sizes, **plain, **settings),
        Dataset.from_list(ROWS),
        processing_class=given["tokenizer"],
        peft_config=LoraConfig(r=4, lora_alpha=32, target_modules=["gate_proj", "up_proj"], task_type="CAUSAL_LM"),
        rollout_func=lambda *_: fixed,
    )
    parameters = [p for p in trainer.model.parameters() if p.requires_grad]
    for parameter, value in zip(parameters, weights, strict=True):
        parameter.data.copy_(value)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer._prepare_inputs([row for row in ROWS for _ in range(6)]))
    return loss.item(), torch.autograd.grad(loss, parameters), trainer._metrics["train"]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.5, 0.7)])
@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo"])
def test_the_loss_and_its_gradient_equal_trls(train, tmp_path, loss, beta, temperature):
    sampled, optimizers = {}, []

    def remembering(**arguments):
        sampled.update(arguments)
        return by_ids(**arguments)

    def make_optimizer(pairs, options):
        optimizers.append(Recording([p for pair in pairs.values() for p in (pair.a, pair.b)]))
        return optimizers[0]

    step = train(
        **apt_to_stop(),
        **{"data": ROWS, "eval_data": None, "eval_fraction": 0, "shuffle": False, "max_steps": 2, "generations": 6},
        **{"reward": [remembering, by_text], "reward_weights": WEIGHTS, "make_optimizer": make_optimizer, "lr": 0.08},
        **{"grpo_loss": loss, "beta": beta, "temperature": temperature, "max_grad_norm": 0, "micro_batch_tokens": 48},
    ).steps[-1]
    assert {ids[-1] == EOS for ids in sampled["completion_ids"]} == {True, False}
    assert None in by_ids(**sampled) and step.metrics["equal_groups"] == pytest.approx(1 / 3)

    weights, gradients = zip(*optimizers[0].seen, strict=True)
    expected_loss, expected, log = trl_step(
        sampled, weights, tmp_path, loss_type=loss, beta=beta, temperature=temperature
    )
    for ours, theirs in zip(gradients, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert step.loss == pytest.approx(expected_loss, abs=1e-5)
    names = {
        "reward": "reward",
        "reward/by_text": "rewards/by_text/mean",
        "completion_length": "completions/mean_length",
    }
    for ours, theirs in (names | {"cut_off": "completions/clipped_ratio"} | ({"kl": "kl"} if beta else {})).items():
        assert step.metrics[ours] == pytest.approx(log[theirs][-1], rel=1e-3)
    assert not beta or step.metrics["kl"] > 1e-3
