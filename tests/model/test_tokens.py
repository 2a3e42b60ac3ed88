import pytest
import torch

from lora_ffn.config.model import ModelOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.model.load import load_model, load_tokenizer
from lora_ffn.model.tokens import untrained_tokens
from tests.tiny import tiny_model, tiny_tokenizer

PAD, START, END = 0, 1, 2
CHAT = Example([START, 50, 51, 52, END], [IGNORE, IGNORE, IGNORE, 52, END])


def with_twins(first, second):
    model = tiny_model()
    model.lm_head.weight.data[first] = model.lm_head.weight.data[second] * 1.01
    return model


def test_an_end_of_turn_token_with_a_twin_is_found_and_then_so_are_those_that_are_only_read():
    assert untrained_tokens(tiny_model(), tiny_tokenizer(), [CHAT]) == []
    assert untrained_tokens(with_twins(END, PAD), tiny_tokenizer(), [CHAT]) == [END]
    assert untrained_tokens(with_twins(END, START), tiny_tokenizer(), [CHAT]) == [START, END]
    assert untrained_tokens(with_twins(END, START), tiny_tokenizer(), [CHAT], taught=[END]) == []


def test_a_twin_that_the_model_only_reads_is_accepted():
    everything = Example([50, START, 51, END], [IGNORE, START, 51, END])
    assert not untrained_tokens(with_twins(START, PAD), tiny_tokenizer(), [CHAT, everything])


def test_a_near_twin_that_the_model_tells_apart_is_accepted():
    model = with_twins(END, PAD)
    with torch.no_grad():
        model.model.norm.weight *= 50
        hidden = model.model(torch.tensor([CHAT.input_ids[:-1]])).last_hidden_state[0, -1]
        model.lm_head.weight[END] = model.lm_head.weight[PAD] + 0.03 * hidden / hidden.norm()
    assert not untrained_tokens(model, tiny_tokenizer(), [CHAT])


@pytest.mark.slow
def test_smollm2_base_lacks_the_instruct_templates_tokens_and_the_instruct_model_does_not():
    base, instruct = (ModelOptions(model=f"HuggingFaceTB/SmolLM2-135M{end}") for end in ("", "-Instruct"))
    tokenizer = load_tokenizer(instruct)

    def example(question, reply):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(reply)
        return Example(prompt + answer, [IGNORE] * len(prompt) + answer)

    chats = [example("Capital of France?", "Paris.<|im_end|>"), example("I lost my card", "lost_card<|im_end|>")]
    assert not untrained_tokens(load_model(instruct, "cpu"), tokenizer, chats)
    model = load_model(base, "cpu")
    assert not untrained_tokens(model, tokenizer, [example("Capital of France?", "Paris.<|endoftext|>")])
    assert tokenizer.decode(untrained_tokens(model, tokenizer, chats)) == "<|im_start|><|im_end|>"
