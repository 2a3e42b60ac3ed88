"""A tiny random model of every supported family, with the features that set it apart switched on."""

from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny import SHAPE, tiny_model

WINDOW = 6
ALTERNATING = ["sliding_attention", "full_attention"]
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": WINDOW, "layer_types": ALTERNATING}
CLASSIC = {name: value for name, value in SHAPE.items() if name not in ("intermediate_size", "num_key_value_heads")}


def build(model_type, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()


def with_biases(model):
    """Biases start at zero, which would hide one that is left out."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.normal_(std=0.1)
    return model


def gemma2():
    model = tiny_model("gemma2", **GEMMA, attn_logit_softcapping=0.5, final_logit_softcapping=2.0)
    model.set_attn_implementation("eager")  # SDPA ignores the cap
    return model


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_first_dropout"], 0.0)
    return with_biases(build("gpt2", **CLASSIC, **dropouts, n_inner=48))


def opt():
    model = with_biases(build("opt", **CLASSIC, ffn_dim=48, word_embed_proj_dim=32, dropout=0.0, init_std=0.1))
    for layer in model.model.decoder.layers:
        layer.fc1.bias.data += 0.4  # so that no ReLU is shut for every token
    return model


def gemma3_multimodal():
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return build(
        "gemma3",
        text_config=SHAPE | GEMMA,
        vision_config=vision | {"image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
        initializer_range=0.1,
    )


def mistral3_multimodal():
    """Its vision tower has gate_proj, up_proj and down_proj of its own."""
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=SHAPE | {"model_type": "mistral", "head_dim": 8},
        vision_config=vision | {"model_type": "pixtral", "image_size": 16, "patch_size": 8, "head_dim": 16},
        image_token_index=1000,
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


DENSE = {
    "llama": lambda: with_biases(tiny_model("llama", mlp_bias=True)),
    "mistral": partial(tiny_model, "mistral", sliding_window=WINDOW),
    "qwen2": lambda: with_biases(
        tiny_model("qwen2", use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1)
    ),
    "qwen3": partial(tiny_model, "qwen3", head_dim=16, tie_word_embeddings=True),
    "smollm3": partial(tiny_model, "smollm3", no_rope_layer_interval=2),
    "olmo2": partial(tiny_model, "olmo2"),
    "granite": partial(
        tiny_model,
        "granite",
        embedding_multiplier=3.0,
        residual_multiplier=0.5,
        attention_multiplier=0.2,
        logits_scaling=4.0,
    ),
    "cohere": partial(tiny_model, "cohere", logit_scale=0.5),
    "gemma2": gemma2,
    "gemma3": partial(tiny_model, "gemma3_text", **GEMMA),
    "phi3": partial(tiny_model, "phi3", sliding_window=WINDOW),
    "glm4": partial(tiny_model, "glm4", head_dim=8),
    "gemma3_multimodal": gemma3_multimodal,
    "mistral3_multimodal": mistral3_multimodal,
    "gpt2": gpt2,
    "opt": opt,
}
HYBRID = {
    "lfm2": partial(tiny_model, "lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "qwen3_5": partial(
        tiny_model,
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        head_dim=32,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
}
MIXTURES = {
    "mixtral": partial(tiny_model, "mixtral", num_local_experts=4, num_experts_per_tok=2),
    # The first layer is dense, so both kinds of FFN occur.
    "qwen3_moe": partial(
        tiny_model, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, mlp_only_layers=[0]
    ),
}
FAMILIES = DENSE | HYBRID | MIXTURES
