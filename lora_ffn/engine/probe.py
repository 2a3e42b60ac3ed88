"""Check a fast engine against the plain one on two rows, on the user's own model and device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.base import Engine
from lora_ffn.engine.batch import Batch, Metrics
from lora_ffn.engine.kernels.frozen import is_frozen_linear
from lora_ffn.engine.kernels.matmul import compute_dtype
from lora_ffn.engine.kernels.projection import project
from lora_ffn.engine.patching import Patch, patched
from lora_ffn.model.hardware import fork_rng
from lora_ffn.model.load import quantization_of

FLOORS = {"loss": 1e-3, "gradient": 1e-2}  # relative errors that always pass, and all that exact arithmetic is allowed
MARGIN = 3  # in 16 bits or fewer: times the distance that rounding alone puts between two stock runs
PROMPT_TOKENS = 56


def _examples(vocabulary: int) -> list[Example]:
    """A long prompt with a short reply, and a row that branches off it and lies where a leak would reach it."""
    first = [(101 + 37 * i) % vocabulary for i in range(PROMPT_TOKENS + 8)]
    second = first[:6] + [(token + 1) % vocabulary for token in first[6:14]]
    return [Example(row, [IGNORE] * (len(row) - 6) + row[-6:]) for row in (first, second)]


@contextmanager
def nonzero_updates(model: Any) -> Iterator[None]:
    """B starts at zero, which would hide the update and A's gradient. Everything is put back afterwards."""
    generator = torch.Generator().manual_seed(0)
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    gradients = [p.grad for _, p in trainable]
    zeros = [p for name, p in trainable if "lora_B" in name and not p.any()]
    device = model.get_input_embeddings().weight.device
    try:
        for parameter in zeros:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.01)
        with fork_rng(device):
            yield
    finally:
        for parameter in zeros:
            parameter.data.zero_()
        for (_, parameter), gradient in zip(trainable, gradients, strict=True):
            parameter.grad = gradient


class Probe:
    """The stock model's figures, and how far rounding alone moves them."""

    def __init__(self, plain: Engine, training: bool, dropout: bool) -> None:
        """No two engines draw the same `dropout` masks, so then they are compared in eval mode."""
        self.plain, self.training, self.dropout = plain, training, dropout
        self.examples = _examples(plain.layout.config.vocab_size)
        self._stock_error = 0.0  # of stock PEFT's gradient in 16 bits, once `as_accurate` has measured it
        self.embedding = plain.model.get_input_embeddings()
        # An int8 base rounds its inputs about as coarsely as bfloat16 does, whatever their dtype.
        eps = torch.finfo(torch.bfloat16 if quantization_of(plain.model) == "int8" else plain.dtype).eps
        with patched(_stock_products(plain, plain.dtype)):
            self.expected, self.bounds = self._measure(plain), FLOORS
            if eps > torch.finfo(torch.float32).eps:
                rounding = self._errors(self._measure_from(partial(_nudged, eps=eps), plain))
                self.bounds = {name: max(FLOORS[name], MARGIN * error) for name, error in rounding.items()}
                # A dozen losses say little about their own rounding, and they can be the same by chance.
                self.bounds["loss"] = max(self.bounds["loss"], 2 * eps)

    def mismatch(self, engine: Engine) -> str | None:
        """What differs by more than rounding, if anything. Raises whatever a training step would."""
        if self.training and self.dropout:
            self._measure(engine, dropout=True)
        bounds = self.bounds
        if engine.options.int8_backward == "on":
            bounds = bounds | {"gradient": max(bounds["gradient"], self._stock_error)}
        for name, error in self._errors(self._measure(engine)).items():
            if not error <= bounds[name]:
                return f"its {name} is {error:.1%} off the stock model's, where rounding explains {bounds[name]:.1%}"
        return None

    def as_accurate(self, engine: Engine) -> Callable[[], str | None]:
        """A check that `engine`, after some change, has a gradient as near float32's as stock PEFT's in 16 bits."""
        if engine.dtype == torch.float32:
            exact = self.expected["gradient"]
            with patched([*_stock_products(self.plain, torch.bfloat16), *_narrowed_vectors(self.plain.model)]):
                stock = self._measure_from(Tensor.bfloat16, self.plain)["gradient"]
        else:  # each weight is widened in its turn
            exact, stock = self._measure_from(Tensor.float, engine)["gradient"], self.expected["gradient"]
        self._stock_error = theirs = _relative_error(stock, exact)

        def check() -> str | None:
            if (ours := _relative_error(self._measure(engine)["gradient"], exact)) <= theirs:
                return None
            return f"its gradient is {ours:.1%} off float32's, and stock PEFT's {theirs:.1%}"

        return check

    def _measure_from(self, change: Callable[[Tensor], Tensor], engine: Engine) -> Metrics:
        """With a `change` to the embeddings."""
        with self.embedding.register_forward_hook(lambda _, __, output: change(output)):
            return self._measure(engine)

    def _measure(self, engine: Engine, dropout: bool = False) -> Metrics:
        if not self.training:
            return {"loss": torch.cat(engine.logprobs(self.examples))}
        seen = {}

        def loss(index: int, logprobs: list[Tensor]) -> Metrics:
            seen[index] = logprobs[0].detach()
            return {"loss": -logprobs[0].sum()}

        engine.attempt(Batch([[example] for example in self.examples], loss, 8), 1, dropout or not self.dropout)
        gradients = [p.grad.flatten() for p in engine.trainable if p.grad is not None]
        return {"loss": torch.cat([seen[0], seen[1]]), "gradient": torch.cat(gradients)}

    def _errors(self, figures: Metrics) -> dict[str, float]:
        return {name: _relative_error(figures[name], want) for name, want in self.expected.items()}


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _stock_products(plain: Engine, dtype: torch.dtype) -> list[Patch]:
    """Where the hardware lacks `dtype`: the same products, up to a hundred times sooner than PyTorch emulates them."""
    native = compute_dtype(dtype, plain.device) == dtype == plain.dtype
    linear = () if native else filter(is_frozen_linear, plain.model.modules())
    return [(module, "forward", partial(project, module)) for module in linear]


def _narrowed_vectors(model: Any) -> Iterator[Patch]:
    """Frozen norm weights and biases in bfloat16. Matrices are narrowed for each product."""
    for module in model.modules():
        vectors = {
            n: p.bfloat16() for n, p in module.named_parameters(recurse=False) if p.ndim == 1 and not p.requires_grad
        }
        yield module, "_parameters", module._parameters | vectors


def _nudged(x: Tensor, eps: float) -> Tensor:
    """An eighth of the values moved by their last bit, which is enough for every later rounding to fall anew."""
    factors = torch.ones(x.shape[-1], dtype=x.dtype, device=x.device)
    factors[::8] += eps
    return x * factors
