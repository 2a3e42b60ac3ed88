from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.optimizers import create_loraplus_optimizer

from lora_ffn import TrainConfig
from lora_ffn.distributed.world import World
from lora_ffn.loading.arguments import Given
from lora_ffn.training.folder import write_adapter
from lora_ffn.training.job import open_trainer, plan_job
from lora_ffn.training.loop import Diverged
from tests.tiny import randomize_adapters, tiny_model, tiny_tokenizer
from tests.training.support import adapter_of, distance, sums


def job_for(model, **options):
    config = TrainConfig(**{"rank": 4, "batch_size": 4, "lr": 2e-3, "eval_fraction": 0} | options)
    return plan_job(config, World(torch.device("cpu")), Given(model, tiny_tokenizer(), sums(9)))


@contextmanager
def trainer_for(model, **options):
    with open_trainer(job_for(model, **options), model) as (trainer, _):
        yield trainer


@pytest.mark.parametrize("changes", [{}, {"engine": "plain"}, {"micro_batch_tokens": 30}, {"lora_plus": 8}], ids=str)
def test_steps_equal_a_stock_peft_loop(train, tmp_path, changes):
    lora = LoraConfig(r=4, lora_alpha=8, target_modules=["gate_proj", "up_proj"], task_type="CAUSAL_LM")
    model = randomize_adapters(get_peft_model(tiny_model(), lora))
    model.save_pretrained(tmp_path / "initial")
    plain = {"shuffle": False, "schedule": "constant", "eval_data": None, "eval_fraction": 0, "optimizer": "adamw"}
    result = train(init_adapter=tmp_path / "initial", epochs=1, **plain, **changes)

    tokenizer = tiny_tokenizer()
    ratio = changes.get("lora_plus", 1)
    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=2e-3, loraplus_lr_ratio=ratio, weight_decay=0.0)
    for step, start in zip(result.steps, (0, 4, 8), strict=True):
        rows = sums(9)[start : start + 4]
        prompts = [f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n" for row in rows]
        texts = [f"{prompt}{row['completion']}<|im_end|>" for prompt, row in zip(prompts, rows, strict=True)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, prompt in enumerate(prompts):
            labels[row, : len(tokenizer(prompt).input_ids)] = -100
        loss = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 1, "so that clipping is tested"
        assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert step.tokens == batch.attention_mask.sum()
    assert distance(adapter_of(result.output), get_peft_model_state_dict(model)) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dropout": 0.2, "activation_checkpointing": "on"}),
        ("llama", {"dora": True, "rslora": True, "lora_plus": 4}),
        ("phi3", {"strategy": "minimal", "weight_decay": 0.1}),
        ("mixtral", {"strategy": "full"}),
    ],
    ids=str,
)
def test_a_new_trainer_continues_a_state_exactly_and_stock_peft_loads_it(family, options, tmp_path):
    base, ids = tiny_model(family), torch.arange(3, 20)[None]
    job = job_for(base, **options)
    with open_trainer(job, base) as (first, record):
        first.step(), first.step()
        state = first.state()
        losses = [first.step().loss for _ in range(3)]
        expected, logits = first.adapter(), first.model(input_ids=ids).logits
        write_adapter(tmp_path, job, first, record, expected, first.log)
    with open_trainer(job, base) as (second, _):
        second.load(state)
        assert [second.step().loss for _ in range(3)] == losses
        torch.testing.assert_close(second.adapter(), expected, rtol=0, atol=0)
    assert all(weight.any() for weight in expected.values())
    torch.testing.assert_close(PeftModel.from_pretrained(tiny_model(family), tmp_path)(input_ids=ids).logits, logits)


def test_float16_repeats_an_overflowing_step_at_a_lower_scale():
    with trainer_for(tiny_model()) as trainer:
        expected = [trainer.step() for _ in range(2)]
    with trainer_for(tiny_model().half()) as trainer:
        trainer.loss_scale = 2.0**24
        steps = [trainer.step() for _ in range(2)]
        assert 1 < trainer.state().loss_scale < 2.0**24
    for step, reference in zip(steps, expected, strict=True):
        assert (step.loss, step.grad_norm) == pytest.approx((reference.loss, reference.grad_norm), rel=0.02)


def test_an_infinite_gradient_stops_before_the_update():
    with trainer_for(tiny_model(), engine="plain") as trainer:
        trainer.step()
        before = trainer.adapter()
        next(iter(trainer.names)).register_hook(lambda gradient: gradient + torch.inf)
        with pytest.raises(Diverged, match="step 2 the gradient"):
            trainer.step()
        torch.testing.assert_close(trainer.adapter(), before, rtol=0, atol=0)
