from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lora_ffn import LoraFfnError
from lora_ffn.config.inference import SamplingOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.example import IGNORE
from lora_ffn.generation.choose import Completion
from lora_ffn.serving.calls import CallReader
from lora_ffn.serving.reply import Reply
from tests.data.templates import NAMES, REFUSED, source, tokenizer_for
from tests.tiny import tiny_tokenizer

CHAT = ChatFormat(tiny_tokenizer())
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string", "description": "A code."}}, "required": ["zip"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}]
ARGUMENTS = {"zip": "1.50", "days": 3}
READ = {"qwen2_5", "qwen3", "qwen3_6", "llama3_1", "llama3_2", "gptoss", "glm4moe"}


def written(chat, ids, calls=None, prompt=(5,), **options):
    """The reply after these tokens and a stop token, and the pieces that it sent."""
    completion, sent = Completion(prompt, 9999, SamplingOptions()), []
    reply = Reply(SimpleNamespace(chat=chat, calls=calls), completion, **options)
    reply.send = sent.append
    for token in [*ids, None]:
        if not completion.finished:
            completion.tokens.append(token)
            completion.stopped = token is None
            completion.on_token(token)
    assert sent.pop() is None and "".join(sent) == reply.text
    return reply, sent


@given(st.text("abé😀", max_size=20), st.lists(st.text("abé😀", min_size=2, max_size=3), max_size=2))
def test_the_text_ends_before_the_stop_string_that_is_complete_first(text, stops):
    reply, _ = written(CHAT, CHAT.tokenizer(text)["input_ids"], stops=stops)
    seen = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), text)
    assert reply.text == seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]


@given(st.lists(st.integers(0, 258), max_size=30))
def test_any_tokens_give_the_tokenizers_own_text(ids):
    assert written(CHAT, ids)[0].text == CHAT.tokenizer.decode(ids)


def test_a_plain_continuation_keeps_its_first_space():
    core = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    chat = SimpleNamespace(tokenizer=PreTrainedTokenizerFast(tokenizer_object=core))
    assert written(chat, [1, 0], prompt=(0,), continues=True)[1] == [" two", " one"]
    assert written(chat, [1, 0], prompt=(0,))[1] == ["two", " one"]


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(REFUSED)))
def test_a_call_is_read_as_it_was_trained_or_tools_are_refused(name):
    chat = ChatFormat(tokenizer_for(name))
    calls = CallReader(chat)
    if not calls.openings:
        assert name not in READ
        return
    if "tools" not in source(name):  # it spells calls, but could not tell the model what there is to call
        with pytest.raises(LoraFfnError, match='would drop the list of "tools"'):
            chat.prompt_ids([{"role": "user", "content": "Where?"}], TOOLS)
        return
    call = {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    ids = [token for token in chat.encode(Conversation(messages, TOOLS))[-1].labels if token != IGNORE][:-1]
    reply, _ = written(chat, ids, calls, tools=TOOLS)
    assert (reply.calls, reply.finish_reason) == ([("find", ARGUMENTS)], "tool_calls")
    assert "find" not in reply.text and "call" not in reply.text


def test_json_that_calls_no_tool_is_text():
    chat, text = ChatFormat(tokenizer_for("qwen2_5")), 'Here: {"name": "Aromi"} '
    reply, sent = written(chat, chat.tokenizer(text)["input_ids"], CallReader(chat), tools=TOOLS)
    assert (reply.text, reply.calls, reply.finish_reason, sent[0]) == (text, [], "stop", "H")
