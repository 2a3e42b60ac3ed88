import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.conversation import Conversation
from lora_ffn.errors import LoraFfnError
from tests.data.support import assistant, learned, learned_runs, prepared, system, user
from tests.tiny import CHATML, SPECIAL, tiny_tokenizer


def merging_tokenizer(kind="bytes", template=CHATML):
    """Merges blank lines and words, adds BOS, and pads with EOS."""
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    text = ["\n\n"] * 9 + ["football", "user", "assistant", "system", "a b c"] * 3
    core.train_from_iterator(text, trainers.BpeTrainer(special_tokens=[*SPECIAL, "<s>"], show_progress=False))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    tokens = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)


CHAT = ChatFormat(tiny_tokenizer())
words = st.lists(st.sampled_from(["a", " ", "\n", "é", "😀", "assistant\n", *SPECIAL]), min_size=1).map("".join)


@given(st.lists(st.tuples(words, words), min_size=1, max_size=3))
def test_labels_are_each_reply_and_its_end_whatever_the_text(turns):
    messages = [message for question, answer in turns for message in (user(question), assistant(answer))]
    (example,) = CHAT.encode(Conversation(messages))
    assert [text for _, text in learned_runs(CHAT.tokenizer, [example])] == [a + "<|im_end|>" for _, a in turns]
    assert example.labels.count(2) == len(turns)  # a spelt-out <|im_end|> is text, and does not stop the model
    assert example.input_ids.count(1) == len(messages)
    for question in CHAT.questions(Conversation(messages)):
        start = len(question.prompt_ids)
        assert example.input_ids[:start] == question.prompt_ids
        assert example.labels[start - 1] == -100 != example.labels[start]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_ids_are_the_stock_ids_with_one_bos_and_every_eos_learned(kind):
    tokenizer = merging_tokenizer(kind, "{{ bos_token }}" + CHATML)
    messages = [system("a b"), user("football"), assistant("football a"), user("b"), assistant("c")]
    (example,) = ChatFormat(tokenizer).encode(Conversation(messages))
    assert example.input_ids == tokenizer.apply_chat_template(messages, return_dict=False)[:-1]
    assert (example.input_ids.count(3), example.labels.count(tokenizer.pad_token_id)) == (1, 2)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(("template", "prompt", "reply"), [(None, "foot", "ball"), (CHATML, "a", "\na")])
def test_no_token_spans_the_prompt_and_the_reply(kind, template, prompt, reply):
    chat = ChatFormat(merging_tokenizer(kind, template))
    (example,) = chat.encode(Conversation([user(prompt), assistant(reply)]))
    context = chat.tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True, return_dict=False)
    joint = chat.tokenizer.apply_chat_template([user(prompt), assistant(reply)], return_dict=False)
    assert joint[: len(context)] != context
    assert example.input_ids[: len(context)] == context
    assert example.labels == [-100] * len(context) + example.input_ids[len(context) :]
    assert chat.tokenizer.decode(example.input_ids) == chat.tokenizer.decode(context) + reply + "<|im_end|>"


def test_a_base_model_learns_completion_and_eos_and_keeps_the_format():
    tokenizer = merging_tokenizer(template=None)
    data = prepared([{"prompt": "a b", "completion": " c"}], tokenizer)
    assert learned_runs(tokenizer, data.train[0]) == [("<s>a b", " c<|im_end|>")]
    assert tokenizer.chat_template is None
    again = ChatFormat(data.tokenizer, data.format)
    assert (tokenizer.decode(again.prompt_ids([user("a b")])), again.stop_ids) == ("<s>a b", [2])


def test_a_reply_of_weight_zero_is_context():
    data = prepared([{"messages": [user("q"), assistant("bad", weight=0), user("r"), assistant("good"), user("bye")]}])
    ((context, reply),) = learned_runs(data.tokenizer, data.train[0])
    assert "bad" in context and reply == "good<|im_end|>"
    assert "after the last learned reply" in data.notices[0]


def test_the_whole_text_can_be_learned():
    ((example,),) = prepared([{"prompt": "q", "completion": "a"}], learn="all").train
    assert example.labels == [-100, *example.input_ids[1:]]


def test_the_system_file_is_read_into_the_format(tmp_path):
    (path := tmp_path / "system.txt").write_bytes("\ufeffBe\r\nbrief\r\n".encode())
    chat = ChatFormat(tiny_tokenizer(), FormatOptions(system_file=path))
    assert (chat.options.system, chat.options.system_file) == ("Be\nbrief", None)
    assert chat.prompt_ids([user("q")]) == CHAT.prompt_ids([system("Be\nbrief"), user("q")])
    assert chat.prompt_ids([system("own"), user("q")]) == CHAT.prompt_ids([system("own"), user("q")])


def test_a_template_with_no_token_of_the_model_gets_eos(tmp_path):
    (path := tmp_path / "t.jinja").write_text(CHATML.replace("<|im_start|>", "### ").replace("<|im_end|>", ""))
    data = prepared([{"prompt": "q", "completion": "a"}], chat_template=path)
    assert learned_runs(data.tokenizer, data.train[0]) == [("### user\nq\n### assistant\n", "a<|im_end|>")]
    assert (data.tokenizer.chat_template, data.format.chat_template) == (path.read_text(), None)
    assert "<|im_end|> is added" in data.notices[0]


def test_a_template_that_raises_names_the_row():
    template = "{% if messages[0].content == 'bad' %}{{ raise_exception('No.') }}{% endif %}" + CHATML
    with pytest.raises(LoraFfnError, match="row 2: the chat template refuses it: No"):
        prepared([{"prompt": prompt, "completion": "a"} for prompt in ("q", "bad")], chat_template=template)


def test_reasoning_is_refused_or_dropped_on_request_where_the_template_has_no_place_for_it():
    rows = [{"messages": [user("q"), assistant("a", reasoning_content="because")]}]
    with pytest.raises(LoraFfnError, match=r"row 1: .*--drop-reasoning"):
        prepared(rows)
    assert learned(prepared(rows, drop_reasoning=True)) == ["a<|im_end|>"]


@pytest.mark.parametrize("text", ["a b", "<s>a b<|im_end|>", " \n<s>a b<|im_end|>\n", "a b<|im_end|> \n\n"])
def test_formatted_text_has_one_bos_and_one_eos(text):
    tokenizer = merging_tokenizer()
    ((example,),) = prepared([{"text": text}], tokenizer).train
    assert tokenizer.decode(example.input_ids) == "<s>a b<|im_end|>"


def test_a_base_models_formatted_prompt_and_completion_have_one_bos_and_one_eos():
    tokenizer = merging_tokenizer(template=None)
    data = prepared([{"prompt": "\n<s>a b", "completion": " c<|im_end|>\n"}], tokenizer)
    assert learned_runs(tokenizer, data.train[0]) == [("<s>a b", " c<|im_end|>")]
    chat = ChatFormat(tokenizer)
    assert chat.raw_ids("\n<s>a b") == chat.raw_ids("a b") == tokenizer("a b")["input_ids"]


@pytest.mark.parametrize(("change", "count"), [("trim", "2 rows"), ("replace('7', '8')", "1 row")])
def test_replies_that_the_template_changes_are_counted(change, count):
    rows = [{"prompt": " q ", "completion": reply} for reply in ("a <|im_end|>", "  7", "b\n")]
    (_, notice) = prepared(rows, chat_template=CHATML.replace("m.content", f"m.content | {change}")).notices
    assert notice.startswith(f"{count} with a reply that the chat template trims") and notice.endswith("row 2")
    assert len(prepared(rows).notices) == 1
