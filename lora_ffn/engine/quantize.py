"""Hold a base's matrices in eight bits only: `--quantize int8`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lora_ffn.engine.kernels.frozen import Int8, frozen_weight
from lora_ffn.engine.kernels.int8 import ALIGNMENT, Int8Matrix
from lora_ffn.engine.kernels.projection import Projection
from lora_ffn.model.layout import find_layout

SAMPLE_TOKENS = 128


class Int8Linear(nn.Linear):
    """PEFT takes it for a linear layer, and whatever reads its `weight` gets an unpacked copy."""

    quantization = "int8"

    def __init__(self, dense: Any, sample: Tensor | None) -> None:
        nn.Module.__init__(self)
        weight = frozen_weight(dense).dense(dense.weight.dtype).detach()
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", dense.bias)
        for name, tensor in Int8Matrix.of(weight.T, sample)._asdict().items():
            self.register_buffer(name, tensor)
        self.register_buffer("qweight", weight.new_empty(0))  # where PEFT looks first for a dtype and a device

    @property
    def frozen_weight(self) -> Int8:
        return Int8(Int8Matrix(*(getattr(self, name) for name in Int8Matrix._fields)))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.frozen_weight.dense(self.get_buffer("qweight").dtype)

    def forward(self, input: Tensor) -> Tensor:
        return Projection(self.frozen_weight, self.bias)(input)


@torch.no_grad()
def quantize_int8(model: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Move a model from the CPU to `device` and `dtype` a layer at a time, replacing its matrices on the way.

    Each is fitted to its inputs in one pass over fixed random tokens: which channels are large hardly depends on the
    text. The embeddings, the head, routers and stacked experts stay as they are.
    """
    layout = find_layout(model)
    paths = {matrix.path for matrix in layout.matrices if not matrix.experts}

    def replace(path: str, dense: Any, inputs: tuple[Tensor, ...] = ()) -> None:
        if type(dense) in (nn.Linear, Conv1D) and not any(width % ALIGNMENT for width in dense.weight.shape):
            model.set_submodule(path, Int8Linear(dense, inputs[0].flatten(0, -2) if inputs else None))

    def move(layer: nn.Module, _: Any) -> None:
        layer.to(device, dtype)

    inside = {id(tensor) for layer in layout.layers for tensor in layer.state_dict(keep_vars=True).values()}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in inside:
            tensor.data = tensor.data.to(device, dtype if tensor.is_floating_point() else None)
    del tensor
    count = min(SAMPLE_TOKENS, getattr(layout.config, "max_position_embeddings", SAMPLE_TOKENS))
    ids = torch.randint(layout.config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))
    with ExitStack() as hooks:
        for layer in layout.layers:
            hooks.enter_context(layer.register_forward_pre_hook(move))
        for path in paths:
            hooks.enter_context(model.get_submodule(path).register_forward_pre_hook(partial(replace, path)))
        model(input_ids=ids.to(device), use_cache=False, logits_to_keep=1)
    model.to(device)
    for path in paths:  # those that the pass did not reach
        replace(path, model.get_submodule(path))
    model.eval()
