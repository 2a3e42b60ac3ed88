"""A base that never learned its chat tokens, and tokens that it does not have at all."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lora_ffn import LoraFfnError, evaluate, export, generate, merge
from lora_ffn.adapters.attach import switched
from lora_ffn.generation.decode import complete
from lora_ffn.loading.adapters import load_adapter
from lora_ffn.runs.record import read_run
from tests.tiny import CHATML, tiny_model, tiny_tokenizer
from tests.training.support import Crash, assert_close, assert_identical, crash_at, two_ranks

ROWS = [{"prompt": word, "completion": "ok"} for word in ("a", "bb", "c", "dd")]
NEW = [f"<w{i}>" for i in range(6)]  # the base has five spare rows


def save_base(folder, tied):
    """No template, and three special tokens with one row between them."""
    model, tokenizer = tiny_model(tie_word_embeddings=tied), tiny_tokenizer()
    model.model.norm.weight.data *= 4
    model.lm_head.weight.data[:3] = model.lm_head.weight.data[5:9].mean(0)
    tokenizer.chat_template, tokenizer.eos_token = None, "<|pad|>"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock_reply(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(folder, max_new_tokens=9))
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]), model(**inputs).logits


@pytest.mark.parametrize(
    ("tied", "stop"),
    [
        (True, "<|im_end|>"),
        (False, "<|new_end|>"),
        pytest.param(False, "<|im_end|>", marks=pytest.mark.slow),
        pytest.param(True, "<|new_end|>", marks=pytest.mark.slow),
    ],
)
def test_the_model_stops_in_stock_peft_and_merged(train, tmp_path, tied, stop):
    options = {"model": save_base(tmp_path / "base", tied), "data": ROWS, "eval_data": ROWS[:2], "engine": "fast"}
    options |= {"chat_template": CHATML.replace("<|im_end|>", stop), "strategy": "full", "max_steps": 60}
    options["lr"] = 3.5e-3  # the default before it falls with the epochs: a random model has everything to learn
    new = [*NEW[:5], stop] * (stop == "<|new_end|>")
    run = train(**options, train_tokens=new, eval_every=0)
    record = read_run(run.output)
    assert record.adapter["tokens"] == (new or ["<|im_start|>", stop])
    assert run.trainable == 2 * 3 * 4 * (32 + 48) + len(record.adapter["tokens"]) * 32 * (1 if tied else 2)
    assert ("resize_token_embeddings(265)" in (run.output / "README.md").read_text()) == bool(new)

    text, logits = stock_reply(AutoPeftModelForCausalLM.from_pretrained(run.output), run.output)
    assert text == f"ok{stop}"
    merged = merge(run.output, tmp_path / "merged").output
    merged_text, merged_logits = stock_reply(AutoModelForCausalLM.from_pretrained(merged), merged)
    assert merged_text == text
    torch.testing.assert_close(merged_logits, logits, rtol=1e-4, atol=1e-4)
    scores = evaluate(run.output, data=ROWS[:2], metrics=["loss", "exact_match"])
    assert scores.totals["exact_match"] == 1
    assert (scores.base.totals["loss"], scores.totals["loss"]) == pytest.approx(
        (run.eval_loss_before, run.eval_loss), rel=1e-3
    )


def test_a_run_with_new_tokens_resumes_continues_and_leaves_a_loaded_model_as_it_was(train, tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    rows = [{"prompt": f"{word}?", "completion": word} for word in NEW]
    options = {"data": rows, "eval_data": rows[:2], "max_steps": 4, "save_every": 2}
    loaded = options | {"model": model, "tokenizer": tokenizer, "train_tokens": NEW}
    whole = train("whole", **loaded)
    with pytest.raises(Crash):
        train(**loaded, on_step=crash_at(3))
    assert_identical(train(**loaded, resume=True).output, whole.output)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.config.vocab_size, len(tokenizer)) == (264, 259)

    assert train("further", **options, init_adapter=whole.output).eval_loss_before == pytest.approx(whole.eval_loss)
    with pytest.raises(LoraFfnError, match="cannot gain one"):
        train("more", **options, init_adapter=whole.output, train_tokens=["<another>"])
    with pytest.raises(LoraFfnError, match="needs a base of its own"):
        generate(whole.output, model=model, prompt="a")


@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.slow), True])
def test_runs_with_and_without_rows_share_a_base(train, tmp_path, tied):
    tiny_model(tie_word_embeddings=tied).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    tokens = {"first": [], "rows": ["<|im_end|>", "!"], "other_rows": ["!"], "last": []}
    runs = {name: train(name, model=base, train_tokens=own, max_steps=2, lr=0.01) for name, own in tokens.items()}
    model, ids = AutoModelForCausalLM.from_pretrained(base), torch.tensor([[1, 3, 2, 3]])
    for name, run in runs.items():
        model = load_adapter(model, str(run.output), name, shared=True)
    for name, run in runs.items():
        alone = AutoPeftModelForCausalLM.from_pretrained(run.output)
        expected = alone.generate(ids, max_new_tokens=8, eos_token_id=None)[:, 4:].tolist()
        with switched(model, name):
            torch.testing.assert_close(model(ids).logits, alone(ids).logits)
            assert complete(model, ids.tolist(), [], max_new_tokens=8) == expected


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_processes_train_the_same_rows_on_the_same_mixture(train, options, tmp_path, shard):
    changes = {"train_tokens": NEW, "data": [ROWS, [{"prompt": "q", "completion": NEW[-1]}]], "data_weights": [1, 1]}
    changes |= {"max_steps": 3, "optimizer": "adamw"}
    codes, errors = two_ranks(options | changes | {"output": tmp_path / "two", "shard": shard}, tmp_path)
    assert codes == [0, 0], errors
    assert_close(tmp_path / "two", train(**changes).output)


def test_a_gguf_adapter_is_refused_since_it_would_lose_the_rows(train, tmp_path):
    with pytest.raises(LoraFfnError, match="token rows"):
        export(train(train_tokens="<|im_end|>", max_steps=1).output, gguf=tmp_path / "adapter.gguf")


@pytest.mark.parametrize(("token", "message"), [(" ", "blank"), ("<café>", "ASCII")])
def test_a_token_that_cannot_be_written_back_is_refused(train, token, message):
    with pytest.raises(LoraFfnError, match=message):
        train(train_tokens=token)
