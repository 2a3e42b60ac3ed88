"""Put PEFT adapters on exactly the planned matrices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lora_ffn.adapters.names import short_names
from lora_ffn.adapters.plan import AdapterPlan, plan_adapters
from lora_ffn.adapters.token_rows import grow, token_indices, trained_rows, with_gaps
from lora_ffn.config.model import AdapterOptions
from lora_ffn.config.strategies import Strategy
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.identity import check_init_adapter
from lora_ffn.model.matrices import Matrix
from lora_ffn.model.nf4 import keep_trainable, without_unused_bitsandbytes


def add_adapters(
    model: PreTrainedModel, strategy: Strategy = "gate_up", *, tokens: Sequence[int] = (), **options: Any
) -> PeftModel:
    """Adapt `model` in place and return an ordinary `PeftModel`, for any trainer.

    `options` are the fields of `AdapterOptions`: rank, alpha, budget, attention, layers, dropout, rslora, dora and
    init_adapter. The adapters are float32, initialised from torch's global generator. `tokens` are ids whose rows of
    the embedding and the head are trained too.
    """
    settings = AdapterOptions(strategy=strategy, **options)
    with ExitStack() as undo:
        peft_model = attach(model, settings, undo, tokens)
        undo.pop_all()
    check_init_adapter(settings.init_adapter, model)
    return peft_model


@contextmanager
def adapted(model: PreTrainedModel, options: AdapterOptions, tokens: Sequence[int] = ()) -> Iterator[PeftModel]:
    """Adapt `model` for the length of a `with` block, then leave it exactly as it was found."""
    with ExitStack() as undo:
        yield attach(model, options, undo, tokens)


def attach(model: PreTrainedModel, options: AdapterOptions, undo: ExitStack, tokens: Sequence[int] = ()) -> PeftModel:
    """Adapt `model` in place. Closing `undo` puts it back."""
    if any(isinstance(module, LoraLayer) for module in model.modules()):
        raise LoraFfnError(
            "This model already has adapters. Take them off with `model = peft_model.unload()`, or load it again. "
            "To train a saved adapter further, pass init_adapter."
        )
    plan = plan_adapters(model, options)
    tokens = with_gaps(model, [*tokens, *plan.tokens])
    if plan.saved and (missing := set(tokens) - set(plan.tokens)):
        raise LoraFfnError(
            f"The adapter in {options.init_adapter} has no row for token {min(missing)}, which must be trained, and "
            "cannot gain one. Merge it, and train on the merged folder."
        )
    grow(model, tokens, undo)
    undo.callback(snapshot(model))
    keep_trainable(model)
    training = model.training
    if plan.saved:
        config = plan.saved.config
        config.lora_dropout, config.inference_mode = options.dropout, False
        config.base_model_name_or_path = config.revision = None
        config.init_lora_weights = True  # the saved weights replace whatever is drawn
    else:
        config = _fresh_config(model, plan, options)
        config.trainable_token_indices = token_indices(model, tokens) if tokens else None
    with without_unused_bitsandbytes():
        peft_model = get_peft_model(model, config)

    created = sum(parameter.numel() for parameter in peft_model.parameters() if parameter.requires_grad)
    created -= sum(rows.numel() for rows in trained_rows(peft_model))
    if created != plan.stored and options.init_adapter:
        raise LoraFfnError(
            f"The adapter in {options.init_adapter} does not fit this model: it holds {plan.stored:,} parameters, and "
            f"its config asks for {created:,} here. Check --model."
        )
    if created != plan.stored:
        raise LoraFfnError(
            f"PEFT made {created:,} adapter parameters on {type(model).__name__} where {plan.stored:,} were planned "
            f"for {', '.join(plan.matrices)}. This layout is not supported."
        )
    if plan.saved:
        set_peft_model_state_dict(peft_model, plan.saved.weights)
    for matrix in plan.targets:
        if matrix.masked:
            owner = model.get_submodule(matrix.path.rpartition(".")[0])
            mask = _HalfMask(lora_layer(model, matrix).lora_B["default"], matrix)
            # Experts and the fused FFN read B without calling it, and a B sharded on its own is whole only in its call.
            for module in (owner, mask.b):
                undo.enter_context(module.register_forward_pre_hook(mask.install))
    return peft_model.train(training)


def _fresh_config(model: PreTrainedModel, plan: AdapterPlan, options: AdapterOptions) -> LoraConfig:
    linear = [matrix for matrix in plan.targets if not matrix.experts]
    stacked = [matrix.path for matrix in plan.targets if matrix.experts]
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=plan.rank,
        lora_alpha=int(plan.alpha) if plan.alpha == int(plan.alpha) else plan.alpha,
        lora_dropout=options.dropout,
        use_rslora=options.rslora,
        use_dora=plan.dora,
        fan_in_fan_out=any(isinstance(model.get_submodule(matrix.path), Conv1D) for matrix in linear),
        target_parameters=short_names(stacked, [name for name, _ in model.named_parameters()], depths=[2]) or None,
        **_module_targets(model, linear, options),
    )


def _module_targets(model: nn.Module, targets: Sequence[Matrix], options: AdapterOptions) -> dict[str, Any]:
    """The plainest settings that make PEFT pick exactly these modules."""
    names, paths = [name for name, _ in model.named_modules()], [matrix.path for matrix in targets]
    # PEFT takes a bare "gate_proj" to mean the stacked experts too, and doubles their rank.
    has_experts = any(p.ndim == 3 and name.endswith("down_proj") for name, p in model.named_parameters())
    depths = [2] if has_experts and any(m.roles != ("attention",) for m in targets) else [1, 2]
    if targets and (layers := options.layer_range()):
        inside = [name for name in names if next((int(x) for x in name.split(".") if x.isdigit()), None) in layers]
        short = short_names(paths, inside, depths)
        if paths[0] not in short:
            return {"target_modules": short, "layers_to_transform": list(layers)}
    return {"target_modules": short_names(paths, names, depths)}


def lora_layer(model: nn.Module, matrix: Matrix) -> Any:
    """PEFT's layer on this matrix of the bare model. If it has none, this is no `LoraLayer`."""
    if not matrix.experts:
        return model.get_submodule(matrix.path)
    owner, _, name = matrix.path.rpartition(".")
    return next((m for m in model.get_submodule(owner).modules() if getattr(m, "parameter_name", None) == name), None)


class _HalfMask:
    """Zeroes the gradient of the rows of B that belong to the other half of a fused [gate; up] matrix.

    Those rows start at zero, so they stay zero under any gradient-based optimizer, weight decay included.
    """

    def __init__(self, b: nn.Linear, matrix: Matrix) -> None:
        self.b = b
        self.start = 0 if matrix.masked == "gate" else matrix.d_out.value
        self.length = matrix.d_out.value
        self.install()

    def install(self, *_: Any) -> None:
        """Runs before each forward pass, because sharding or copying a model replaces B and drops its hooks."""
        weight = self.b.weight
        if weight.requires_grad and self.zero_rows not in (weight._backward_hooks or {}).values():
            weight.register_hook(self.zero_rows)

    @torch.utils.hooks.unserializable_hook
    def zero_rows(self, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        gradient.narrow(0, self.start, self.length).zero_()
        return gradient


@contextmanager
def switched(model: Any, adapter: str | None) -> Iterator[None]:
    """Make another of the model's adapters the active one, or none, for the length of a `with` block."""
    if adapter is not None and adapter not in getattr(model, "peft_config", ()):
        raise LoraFfnError(f'The model has no adapter "{adapter}". Load it first, with `model.load_adapter`.')
    with ExitStack() as undo:
        if isinstance(model, PeftModel):
            undo.callback(snapshot(model))  # PEFT makes whichever adapter it switches on trainable
            if adapter is None:
                undo.enter_context(model.disable_adapter())
            else:
                undo.callback(model.set_adapter, model.active_adapter)
                model.set_adapter(adapter)
        yield


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that puts back every submodule, mode and `requires_grad`, and drops PEFT's attributes and hooks."""
    modules = [(m, dict(m._modules), m.training, set(m._forward_hooks)) for m in model.modules()]
    parameters = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    attributes = dict(vars(model))

    def restore() -> None:
        vars(model).clear()
        vars(model).update(attributes)
        for module, children, training, hooks in modules:
            module._modules.update(children)
            module.training = training
            for added in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[added]
        for parameter, requires_grad in parameters:
            parameter.requires_grad_(requires_grad)

    return restore
