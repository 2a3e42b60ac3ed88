"""Stock transformers and PEFT, and the engines and rows to compare with them."""

import torch
from hypothesis import strategies as st

from lora_ffn import add_adapters
from lora_ffn.config.engine import EngineOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.batch import Batch
from lora_ffn.engine.select import open_engine
from tests.tiny import randomize_adapters, tiny_model


def fast(model=None, strategy="gate_up", adapter=None, **options):
    model = randomize_adapters(add_adapters(model or tiny_model(), strategy, rank=4, **adapter or {})).eval()
    return open_engine(model, EngineOptions(engine="fast", **options), longest=64)


def summed_losses(engine, examples):
    return torch.stack([-logprobs.sum() for logprobs in engine.logprobs(examples)])


def backward(engine, examples, scale):
    """Each example's summed loss, leaving the gradient of `scale` times their total."""
    losses = torch.zeros(len(examples), device=engine.device)

    def loss(index, logprobs):
        losses[index] = -logprobs[0].detach().sum()
        return {"loss": -logprobs[0].sum()}

    engine.backward(Batch([[example] for example in examples], loss, 1 / scale))
    return losses


def stock(model, examples, scale=0.1):
    """Each example's summed loss, and each adapter's gradient of `scale` times their total."""
    losses = []
    for example in examples:
        ids, labels = torch.tensor([[example.input_ids], [example.labels]], device=model.device)
        losses.append(model(input_ids=ids, labels=labels, use_cache=False).loss * example.label_count)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(sum(losses) * scale, list(trainable.values()))
    return torch.stack(losses).detach(), dict(zip(trainable, gradients, strict=True))


def assert_matches_stock(engine, examples, tolerance=1e-4, reference=None):
    losses, gradients = stock(reference or engine.model, examples)
    torch.testing.assert_close(summed_losses(engine, examples), losses, rtol=tolerance, atol=0)
    torch.testing.assert_close(backward(engine, examples, 0.1), losses, rtol=tolerance, atol=0)
    # A gradient that is truly zero, as a query's is in a row of equal tokens, is only rounding in both engines.
    rounding = torch.finfo(torch.float32).eps * torch.nn.utils.get_total_norm(gradients.values())
    for name, expected in gradients.items():
        error = (engine.model.get_parameter(name).grad - expected).norm()
        assert error <= max(tolerance * expected.norm(), rounding), name
    assert any(gradient.any() for gradient in gradients.values())


def reply(prompt, answer):
    return Example([*prompt, *answer], [IGNORE] * len(prompt) + list(answer))


def branching_rows(prefix=20, count=4, length=12, seed=0):
    """Rows with a shared prefix, then a duplicate, a row that is a prefix of another, and one that shares nothing."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(n):
        return torch.randint(3, 250, (n,), generator=generator).tolist()

    shared = tokens(prefix)
    rows = [reply(shared + tokens(i), tokens(length + i)) for i in range(count)]
    return [*rows, rows[0], Example(rows[1].input_ids[:-3], rows[1].labels[:-3]), reply(tokens(2), tokens(length))]


@st.composite
def forests(draw):
    """Each row starts with some of an earlier one, from none of it to all. Any tokens but the first may be learned."""
    rows = []
    for _ in range(draw(st.integers(1, 7))):
        stem = draw(st.sampled_from([[], *(row.input_ids for row in rows)]))
        stem = stem[: len(stem) - draw(st.integers(0, len(stem)))]
        ids = stem + draw(st.lists(st.integers(3, 8), min_size=max(0, 2 - len(stem)), max_size=12))
        labels = [token if draw(st.booleans()) else IGNORE for token in ids[1:-1]]
        rows.append(Example(ids, [IGNORE, *labels, ids[-1]]))
    return rows
