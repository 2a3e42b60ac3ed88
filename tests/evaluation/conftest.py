import pytest

from lora_ffn.config.data import DataOptions
from lora_ffn.config.inference import ScoreOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.prepare import prepare
from lora_ffn.evaluation import score as scoring
from tests.tiny import tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.fixture
def scored(monkeypatch):
    """Scores rows against a model that answers each prompt's text with `answer(prompt)`."""

    def run(rows, answer, metrics=("exact_match",), template=None, **options):
        def complete(model, prompts, stop_ids, *, max_new_tokens, **_):
            return [TOKENIZER(answer(TOKENIZER.decode(list(p))))["input_ids"][:max_new_tokens] for p in prompts]

        monkeypatch.setattr(scoring, "complete", complete)
        settings = DataOptions(eval_fraction=0, chat_template=template)
        data = prepare(settings, TOKENIZER, context_length=None, rows=rows)
        chat = ChatFormat(data.tokenizer, data.format)
        return scoring.score(tiny_model(), chat, data.train, metrics, options=ScoreOptions(**options))

    return run
