import pytest

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.example import IGNORE
from lora_ffn.data.values import InvalidRow
from lora_ffn.generation.answers import answer_reader
from tests.data.templates import NAMES, source, tokenizer_for
from tests.tiny import tiny_tokenizer

QUESTION = {"role": "user", "content": "Three fours?"}
REASONING = [name for name in NAMES if "think" in source(name).lower() or "reasoning" in source(name)]


def written(chat, **reply):
    """What a model that learned this reply generates."""
    example = chat.encode(Conversation(messages=[QUESTION, {"role": "assistant", **reply}]))[-1]
    return chat.tokenizer.decode([token for token in example.labels if token != IGNORE][:-1])


@pytest.mark.parametrize("name", REASONING)
def test_only_the_answer_is_left_under_any_template(name):
    chat = ChatFormat(tokenizer_for(name), FormatOptions(chat_template_kwargs={"enable_thinking": True}))
    replies = [written(chat, content="12")]
    try:
        replies.append(written(chat, content="12", reasoning_content="Four, eight,\ntwelve."))
    except InvalidRow as error:
        assert "would delete" in str(error)
    assert set(map(answer_reader(chat.template), replies)) == {"12"}


def test_markup_that_no_known_template_has_is_learned():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ m.content }}",
        "{% if m.reasoning_content %}((mull {{ m.reasoning_content }} done))\n{% endif %}{{ m.content }}",
    )
    answer = answer_reader(ChatFormat(tokenizer).template)
    assert answer("((mull hmm\ndone))  12") == answer("12") == "12"


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "muse_spark", "qwen3"])
def test_a_call_is_the_same_whatever_reasoning_precedes_it(name):
    chat = ChatFormat(tokenizer_for(name), FormatOptions(chat_template_kwargs={"enable_thinking": True}))
    call = {"id": "call00001", "type": "function", "function": {"name": "times", "arguments": {"a": 3}}}
    replies = [written(chat, content="", tool_calls=[call], reasoning_content=text) for text in ("One.", "Two.")]
    (answer,) = set(map(answer_reader(chat.template), replies))
    assert "times" in answer
