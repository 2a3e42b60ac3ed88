"""Labels under the real chat templates that trl ships."""

import datetime
from functools import cache

import pytest

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.example import Example
from lora_ffn.errors import LoraFfnError
from tests.data.support import assistant, learned_runs, system, user
from tests.data.templates import NAMES, REFUSED, source, tokenizer_for

CHAT = [user("Say: one"), assistant("one"), user("Say: two"), assistant("two")]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "x"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi", "name": "add"}
TOOL_CHAT = [user("Add"), assistant("", tool_calls=[CALL]), RESULT, assistant("two")]
THOUGHT = "<think>\nbecause\n</think>\n\none"

tokenizer_for = cache(tokenizer_for)


def runs(name, messages, tools=None, **options):
    chat = ChatFormat(tokenizer_for(name), FormatOptions(**options))
    return learned_runs(chat.tokenizer, chat.encode(Conversation(messages, tools)))


def stock_prompt(name, messages, tools=None, **arguments):
    tokenizer = tokenizer_for(name)
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False, **arguments)


def twin_replies(name, messages, tools=None):
    """What the template's {% generation %} twin marks, without the line break that follows the end of a turn."""
    tokenizer = tokenizer_for(name)
    twin = source(f"{name}_training")
    marked = tokenizer.apply_chat_template(messages, tools, chat_template=twin, return_assistant_tokens_mask=True)
    labels = [i if mask else -100 for i, mask in zip(marked["input_ids"], marked["assistant_masks"], strict=True)]
    return [text.rstrip("\n") for _, text in learned_runs(tokenizer, [Example(marked["input_ids"], labels)])]


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(REFUSED)))
def test_each_reply_is_learned_in_the_context_of_inference_and_ends_in_a_stop_token(name):
    chat = ChatFormat(tokenizer_for(name))
    found = learned_runs(chat.tokenizer, chat.encode(Conversation(CHAT)))
    assert [context for context, _ in found] == [stock_prompt(name, CHAT[:1]), stock_prompt(name, CHAT[:3])]
    stop = chat.tokenizer.decode(chat.stop_ids[:1])
    for (_, reply), answer in zip(found, ("one", "two"), strict=True):
        assert reply.count(answer) == reply.count(stop) == 1 and reply.endswith(stop) and "Say" not in reply


@pytest.mark.parametrize("name", REFUSED)
def test_templates_that_need_image_parts_are_refused(name):
    with pytest.raises(LoraFfnError, match="--chat-template"):
        runs(name, CHAT)


TWINS = "cohere gemma gemma3 llama3 llama3_1 llama3_2 mistral mistral_7b_v0_3 mistral_nemo phi3 phi3_5"
TWINS += " phi4 phi4_mini qwen2 qwen2_5 qwen3 qwen3_instruct_2507 smollm2 tinyllama"


@pytest.mark.parametrize("name", TWINS.split())
def test_labels_equal_those_of_the_generation_twin(name):
    expected = [twin_replies(name, CHAT[:end])[-1] for end in (2, 4)]
    if name in ("phi3", "phi3_5", "phi4_mini"):  # these twins go on past <|end|>, where generation has stopped
        expected = [reply.removesuffix("</s>").rstrip("\n") for reply in expected]
    assert [reply for _, reply in runs(name, CHAT)] == expected


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2", "mistral_7b_v0_3", "qwen2_5", "qwen3", "qwen3_coder"])
def test_tool_calls_are_learned_and_tool_results_are_not(name):
    prompts = [stock_prompt(name, TOOL_CHAT[:end], TOOLS) for end in (1, 3)]
    replies = [twin_replies(name, TOOL_CHAT[:end], TOOLS)[-1] for end in (2, 4)]
    assert runs(name, TOOL_CHAT, TOOLS) == list(zip(prompts, replies, strict=True))


@pytest.mark.parametrize(("name", "stop"), [("gptoss", "<|call|>"), ("glm4moe", "<|observation|>")])
def test_a_tool_call_ends_in_its_own_stop_token(name, stop):
    chat = ChatFormat(tokenizer_for(name))
    assert runs(name, TOOL_CHAT, TOOLS)[0][1].endswith(stop)
    assert stop in chat.tokenizer.convert_ids_to_tokens(chat.stop_ids)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_8", "deepseek_r1_distill", "deepseekv3"])
@pytest.mark.parametrize("reply", [assistant(THOUGHT), assistant("one", reasoning_content="because")])
def test_reasoning_is_learned_although_later_turns_do_not_see_it(name, reply):
    (context, first), (later, _) = runs(name, [CHAT[0], reply, *CHAT[2:]])
    assert context == stock_prompt(name, CHAT[:1])
    assert (context + first).count("<think>") == 1 and THOUGHT in context + first
    assert first.count("because") == 1
    if name == "qwen3_8":  # it reads only the field, and would put an empty block in front of the tags
        reply = assistant("one", reasoning_content="because")
    assert later == stock_prompt(name, [CHAT[0], reply, CHAT[2]])


def test_deepseek_reasoning_equals_its_twin():
    messages = [CHAT[0], assistant(THOUGHT)]
    assert [reply for _, reply in runs("deepseek_r1_distill", messages)] == twin_replies(
        "deepseek_r1_distill", messages
    )


def test_thinking_can_be_turned_off_but_not_over_reasoning():
    off = {"enable_thinking": False}
    expected = (stock_prompt("qwen3", CHAT[:1], **off), "one<|im_end|>")
    assert runs("qwen3", CHAT[:2], chat_template_kwargs=off) == [expected]
    with pytest.raises(LoraFfnError, match="reasoning"):
        runs("qwen3", [CHAT[0], assistant(THOUGHT)], chat_template_kwargs=off)
    assert runs("qwen3", [CHAT[0], assistant(THOUGHT)], chat_template_kwargs=off, drop_reasoning=True) == [expected]


def test_mistral_keeps_the_system_prompt_that_it_moves_to_the_last_question():
    messages = [system("RULES"), *CHAT]
    prompts = [stock_prompt("mistral_7b_v0_3", messages[:end]) for end in (2, 4)]
    assert runs("mistral_7b_v0_3", messages) == list(zip(prompts, [" one</s>", " two</s>"], strict=True))
    assert all("RULES" in prompt for prompt in prompts)


@pytest.mark.parametrize(
    ("name", "messages", "tools", "message"),
    [
        ("smollm2", CHAT, TOOLS, 'drop the list of "tools"'),
        ("smollm2", TOOL_CHAT, None, "drop a tool call"),
        ("phi3", [CHAT[0], RESULT, CHAT[1]], None, "drop the tool text"),
        ("gptoss", [CHAT[0], assistant("", tool_calls=[CALL, CALL])], TOOLS, "drop a tool call"),
        ("deepseekv3_v3", [*CHAT[:2], RESULT, assistant("text", tool_calls=[CALL])], TOOLS, "drop"),
        ("gemma", [system("s"), *CHAT], None, "System role not supported"),
    ],
)
def test_nothing_is_dropped_in_silence(name, messages, tools, message):
    with pytest.raises(LoraFfnError, match=message):
        runs(name, messages, tools)


def test_the_date_that_a_template_prints_is_remembered():
    assert ChatFormat(tokenizer_for("llama3_2")).options.template_date == datetime.date.today().isoformat()
    assert "03 Feb 2001" in runs("llama3_2", CHAT, template_date="2001-02-03")[0][0]
