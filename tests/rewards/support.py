import json

from tests.tiny import tiny_model, tiny_tokenizer

EOS = 2


def letters(completions, **_):
    """Differs in most groups, even for a random model."""
    return [sum(character.isascii() and character.isalpha() for character in text) / 6 for text in completions]


def rollouts_of(folder):
    return [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]


def apt_to_stop(stops=(EOS,), **changes):
    """`finetune`'s arguments for a model whose replies have many lengths."""
    model = tiny_model(**changes)
    model.model.embed_tokens.weight.data[:, 0] = 4.0
    model.lm_head.weight.data[list(stops), 0] = 0.6
    return {"model": model, "tokenizer": tiny_tokenizer()}
