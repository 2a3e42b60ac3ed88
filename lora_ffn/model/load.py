"""Load a checkpoint's config, tokenizer and weights, or say why that cannot be done."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    StrictDataclassError,
)
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lora_ffn.config.model import Dtype, ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.hardware import default_device, has_bfloat16, release_freed_memory
from lora_ffn.model.layout import bare_model, find_layout
from lora_ffn.model.nf4 import import_bitsandbytes, keep_trainable, quantized_layers
from lora_ffn.model.tokens import has_vocabulary

logger = logging.getLogger(__name__)


def load_config(options: ModelOptions) -> PreTrainedConfig:
    path = Path(options.model).expanduser()
    if path.is_file():
        raise LoraFfnError(f"{path} is a file. --model takes the folder that holds config.json and the weights.")
    if path.is_dir() and not (path / "config.json").exists():
        if (path / "adapter_config.json").exists():
            raise LoraFfnError(
                f"{path} holds an adapter, not a model. Pass its base as --model; to train it further, add "
                f"--init-adapter {path}."
            )
        raise LoraFfnError(f"{path} has no config.json. --model takes a folder in the transformers format.")
    with _explained(options, "config"):
        return AutoConfig.from_pretrained(**_source(options))


def load_tokenizer(options: ModelOptions) -> PreTrainedTokenizerBase:
    config = load_config(options)
    with _explained(options, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(**_source(options), config=config)
    if not has_vocabulary(tokenizer):
        raise LoraFfnError(f"{options.model} has no tokenizer files. Save the tokenizer beside the weights.")
    return tokenizer


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def fixed_rope_length(config: PreTrainedConfig) -> float:
    """Dynamic and long RoPE follow the largest position in a pass, so past this length rows affect each other."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [
        rule.get("original_max_position_embeddings") or config.max_position_embeddings
        for rule in (rope, *rope.values())
        if isinstance(rule, dict) and rule.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(lengths, default=float("inf"))


def quantization(options: ModelOptions, config: PreTrainedConfig) -> str | None:
    """How the weights will be held, on request or because they were saved so. Any 4-bit format counts as nf4."""
    return "nf4" if _saved_quantization(config).get("load_in_4bit") else options.quantize


def quantization_of(model: torch.nn.Module) -> str | None:
    """How a loaded model's matrices are held: int8, nf4 or another of bitsandbytes' 4-bit formats."""
    kinds = [getattr(type(module), "quantization", None) for module in model.modules()]
    return next(filter(None, kinds + [layer.weight.quant_type for layer in quantized_layers(model)]), None)


def resolve_dtype(dtype: Dtype, device: torch.device | str) -> torch.dtype:
    if dtype != "auto":
        return getattr(torch, dtype)
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if torch.device(device).type == "cuda" else torch.float32


def float32_modules(model: Any, *, strict: bool) -> list[str]:
    """Those that the family keeps in float32: in any 16-bit model if `strict`, or else in at least a float16 one."""
    return [*(model._keep_in_fp32_modules_strict or ()), *(() if strict else model._keep_in_fp32_modules or ())]


def empty_model(options: ModelOptions) -> PreTrainedModel:
    """The model's structure on the meta device. Only config.json is read."""
    config = load_config(options)
    with _explained(options, "model"), torch.device("meta"):
        return _auto_class(options, config).from_config(config, trust_remote_code=options.trust_remote_code)


def empty_like(model: Any) -> PreTrainedModel:
    """A loaded model's structure on the meta device, with no adapters and no quantisation."""
    with torch.device("meta"):
        return type(bare_model(model))(deepcopy(model.config))


def load_model(options: ModelOptions, device: torch.device | str | None = None) -> PreTrainedModel:
    """The model with its weights on `device`, in eval mode. int8 is applied afterwards, by `load_base_model`."""
    device = torch.device(device or default_device())
    config = load_config(options)
    dtype = resolve_dtype(options.dtype, device)
    settings = _bitsandbytes(options, config)
    if quantization(options, config) == "nf4":
        import_bitsandbytes()
        gc.collect()  # its layers and their weights refer to each other, so an earlier model may still hold memory
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"  # the default, SDPA, ignores the cap
    with _explained(options, "weights"):
        model, report = _auto_class(options, config).from_pretrained(
            **_source(options),
            **settings,
            dtype=dtype,
            device_map={"": device},
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
    if random := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise LoraFfnError(
            f"{options.model} lacks {len(random)} of the weights that its config.json describes, such as {random[0]}, "
            "or holds them in another shape. They would be random. Use a complete language-model checkpoint."
        )
    if quantization(options, config) == "nf4":
        for layer in quantized_layers(model):
            layer.compute_dtype = dtype  # a saved checkpoint may name one that this device lacks
        keep_trainable(model)
        copy_out_of_files(model)
        if any(ffn.kind == "experts" for ffn in find_layout(model).ffns):
            logger.warning(
                "bitsandbytes cannot quantise stacked experts, so those of %s stay in %s.", options.model, dtype
            )
    release_freed_memory()  # what the loader's threads freed, no other thread can reuse
    return model.eval()


def copy_out_of_files(model: torch.nn.Module) -> None:
    """Unquantised weights are views of the checkpoint's mapped files, and would keep all of it in memory."""
    for weight in model.parameters():
        if weight.is_cpu and not hasattr(weight, "quant_state"):
            weight.data = weight.data.clone()
    release_freed_memory()


def check_one_device(model: torch.nn.Module) -> None:
    """Refuse a caller's model that `device_map` has spread out. Weights that it offloads are on the meta device."""
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        where = "Weights of this model are offloaded" if "meta" in devices else f"This model is on {', '.join(devices)}"
        raise LoraFfnError(
            f'{where}, and all of it must be on one device. Load it with device_map={{"": 0}} in place of "auto". '
            'If it is too large for that, pass its name with quantize="nf4", or train with shard=True under '
            "`accelerate launch`."
        )


def _source(options: ModelOptions) -> dict[str, Any]:
    return {
        "pretrained_model_name_or_path": str(Path(name).expanduser()) if (name := options.model)[:1] == "~" else name,
        "revision": options.revision,
        "trust_remote_code": options.trust_remote_code,
    }


def _auto_class(options: ModelOptions, config: PreTrainedConfig) -> Any:
    if not getattr(config, "is_encoder_decoder", False):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise LoraFfnError(
        f'{options.model} is a "{config.model_type}" model, not a decoder-only language model. '
        "Choose one such as Llama, Qwen or Gemma."
    )


def _saved_quantization(config: PreTrainedConfig) -> dict[str, Any]:
    saved: Any = getattr(config, "quantization_config", None) or {}
    return saved if isinstance(saved, dict) else saved.to_dict()


def _bitsandbytes(options: ModelOptions, config: PreTrainedConfig) -> dict[str, Any]:
    saved = _saved_quantization(config)
    if saved and not saved.get("load_in_4bit"):
        method = "8-bit bitsandbytes" if saved.get("load_in_8bit") else saved.get("quant_method", "another method")
        raise LoraFfnError(
            f"{options.model} is quantised with {method}, and only bitsandbytes 4-bit is supported. "
            "Use the unquantised checkpoint, with --quantize nf4 if memory is short."
        )
    if quantization(options, config) == "nf4" and find_spec("bitsandbytes") is None:
        raise LoraFfnError("4-bit weights need bitsandbytes. Install it with: pip install bitsandbytes")
    if saved and options.quantize == "int8":
        raise LoraFfnError(f"{options.model} is stored in 4 bits. Omit --quantize, or use the unquantised checkpoint.")
    if saved or options.quantize != "nf4":
        return {}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return {"quantization_config": nf4}


@contextmanager
def _explained(options: ModelOptions, part: str) -> Iterator[None]:
    """Turn the libraries' failures to load into one message."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
        raise LoraFfnError(_explain(error, options, part)) from error


def _explain(error: BaseException, options: ModelOptions, part: str) -> str:
    name = options.model
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return (
                f"{name} is gated, and you have no access yet. Accept its terms at https://huggingface.co/{name}, "
                "then log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return (
                f'There is no folder or hub model "{name}". Check the spelling; for a private model, '
                "log in with `hf auth login`."
            )
        if isinstance(cause, RevisionNotFoundError):
            return f'{name} has no revision "{options.revision}". Check --revision.'
        if isinstance(cause, LocalEntryNotFoundError):
            revision = f' at revision "{options.revision}"' if options.revision else ""
            return (
                f'Cannot find the {part} of "{name}"{revision}: there is no such folder or cached copy, and the hub '
                "is out of reach or refused. Check the spelling and the connection."
            )
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error) and not options.trust_remote_code:
        return f"{name} only loads by running Python code of its own. Read that code, then pass --trust-remote-code."
    return f"Cannot load the {part} of {name}: {' '.join(str(error).split())}"
