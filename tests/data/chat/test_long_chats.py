import pytest

from lora_ffn.data.chat import replies
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.chat.template import Template
from lora_ffn.data.chat.tokens import Encoder
from lora_ffn.data.conversation import Conversation
from lora_ffn.errors import LoraFfnError
from tests.data.support import assistant, prepared, system, user
from tests.data.templates import source, tokenizer_for
from tests.tiny import CHATML, tiny_tokenizer

CHANGING = {
    "numbers its turns": CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index }}"),
    "shortens old replies": CHATML.replace(
        "m.content", "'' if loop.revindex > 9 and loop.index is even else m.content"
    ),
    "reacts to one message": "{% if messages[-1].content == 'q20' %}!{% endif %}" + CHATML,
}


def chat_of(turns):
    return [message for i in range(turns) for message in (user(f"q{i}"), assistant(f"a{i}"))]


def both_ways(monkeypatch, tokenizer, messages):
    quick = ChatFormat(tokenizer).draft(Conversation(messages))
    monkeypatch.setattr(replies, "MANY_REPLIES", len(messages))
    return quick, ChatFormat(tokenizer).draft(Conversation(messages))


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "gemma3", "mistral_7b_v0_3", "phi3"])
def test_a_long_chat_is_what_rendering_every_context_gives(monkeypatch, name):
    messages = [system("RULES"), *chat_of(40)]
    messages[20]["weight"] = 0
    quick, exact = both_ways(monkeypatch, tokenizer_for(name), messages)
    assert quick == exact


@pytest.mark.parametrize("name", CHANGING)
def test_that_holds_for_a_template_that_looks_beyond_the_last_turns(monkeypatch, name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHANGING[name]
    quick, exact = both_ways(monkeypatch, tokenizer, chat_of(40))
    assert quick == exact


def test_a_message_dropped_deep_in_a_long_chat_is_refused():
    messages = chat_of(40)
    messages.insert(50, system("late"))
    with pytest.raises(LoraFfnError, match=r"drop the system text \(message 51\)"):
        prepared(
            [{"messages": messages}],
            None,
            9999,
            chat_template=CHATML.replace("messages", "messages if m.role != 'system'"),
        )


@pytest.mark.parametrize(("template", "limit"), [(CHATML, 10**6), (source("qwen3"), 512)], ids=["fits", "too long"])
def test_work_grows_in_step_with_a_chats_length(monkeypatch, template, limit):
    work, render, encode = [], Template.render, Encoder.encode
    monkeypatch.setattr(Template, "render", lambda s, m, *a, **k: (work.append(len(m)), render(s, m, *a, **k))[1])
    monkeypatch.setattr(Encoder, "encode", lambda s, texts: (work.extend(map(len, texts)), encode(s, texts))[1])
    totals = []
    for turns in (100, 400):
        prepared([{"messages": chat_of(count)} for count in (1, turns)], None, limit, chat_template=template)
        totals.append(sum(work) - sum(totals))
    assert totals[1] < 5 * totals[0]
