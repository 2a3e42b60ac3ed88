"""A training step at a real model's shape on the meta device, through the branches that a GPU takes.

A meta tensor has no values, so a copy of one to the host raises. A read of one number is counted, and gives True.
"""

import weakref
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from lora_ffn import add_adapters, supervised
from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.attention import dispatch
from lora_ffn.engine.fast import FastEngine, mixes_only_by_attention
from lora_ffn.engine.kernels.head import LogitRule
from lora_ffn.engine.trace import Trace
from lora_ffn.model.layout import find_layout
from tests.engine.oracle import reply

ATEN = torch.ops.aten
NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "0.5B": ("qwen2", (896, 4864, 24, 14, 2, 151936), {}),
    "8B": ("llama", (4096, 14336, 32, 32, 8, 128256), {}),
    "hybrid": ("qwen3_5_text", (1024, 3584, 24, 8, 2, 248320), {"head_dim": 256, "linear_num_value_heads": 16}),
    "mixture": ("qwen3_moe", (2048, 6144, 48, 32, 4, 151936), {"head_dim": 128, "moe_intermediate_size": 768}),
}


class Counter(TorchDispatchMode):
    """The kernels launched, the host's reads, and the most bytes that the tensors made meanwhile held at once."""

    def __init__(self):
        super().__init__()
        self.kernels = self.reads = self.held = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is ATEN._local_scalar_dense.default and args[0].is_meta:
            self.reads += 1
            return True
        result = operator(*args, **kwargs or {})
        given, made = (
            {id(storage := x.untyped_storage()): storage for x in tree_leaves(own) if getattr(x, "is_meta", False)}
            for own in ((args, kwargs), result)
        )
        new = [made[key] for key in made.keys() - given.keys()]
        self.kernels += bool(made and (new or operator._schema.is_mutable) and "empty" not in operator.__name__)
        for storage in new:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


class FusedNorm(torch.autograd.Function):
    """What CUDA's RMSNorm launches and keeps."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    return ATEN._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


def as_on_a_gpu(patch):
    patch.setattr(torch.Tensor, "is_cuda", property(lambda x: x.is_meta))
    patch.setattr(dispatch, "has_varlen_kernel", lambda query, value: True)
    patch.setattr(torch.nn.functional, "rms_norm", lambda x, *_: FusedNorm.apply(x))
    patch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused_attention)
    patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no meta device


def base(shape):
    family, sizes, others = SHAPES[shape]
    settings = dict(zip(NAMES.split(), sizes, strict=True))
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **settings, **others), dtype=torch.bfloat16
        )


def step(model, rows, length, **adapter):
    """The `Counter` of one step on rows that share nothing, of which the second half is learned."""
    with torch.device("meta"):
        model = add_adapters(model, **adapter)
    layout = find_layout(model)
    vectors = [(m, m.weight) for m in model.modules() if getattr(getattr(m, "weight", None), "ndim", 0) == 1]
    for module, weight in vectors:  # the engine looks at each norm's values when it opens
        module.weight = torch.nn.Parameter(torch.ones_like(weight, device="cpu"), requires_grad=False)
    options = EngineOptions(micro_batch_tokens=2**14)
    trace = Trace(LogitRule(), layout.ffns[-1], "dropout" in adapter)
    engine = FastEngine(model, options, trace, mixes_only_by_attention(layout))
    for module, weight in vectors:
        torch.utils.swap_tensors(module.weight, weight)
    batch = supervised([[reply([row] * (length // 2), [row] * (length // 2))] for row in range(rows)])
    with Counter() as counter:
        engine.backward(batch)
    return counter
