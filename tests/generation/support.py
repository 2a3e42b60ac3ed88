import torch

from lora_ffn.config.inference import SamplingOptions
from lora_ffn.generation.decode import finish, requests
from lora_ffn.generation.sampler import Sampler

STOPS = list(range(2, 30))
SYSTEM = list(range(40, 70))
TAILS = [[60], list(range(80, 250)), [61, 62, 70], [], [90, 91]]
GROUPS = [SYSTEM + tail for tail in TAILS for _ in range(3)]


def sample(model, prompts=GROUPS, count=8, temperature=1.0, stops=STOPS, sampler=None, **options):
    completions = requests(model, prompts, count, SamplingOptions(temperature=temperature, seed=0))
    finish(sampler or Sampler(model, stops, **options), completions)
    return completions


@torch.no_grad()
def stock_logprobs(model, completion):
    """Of the reply's tokens, from one stock forward pass over the row alone."""
    ids = torch.tensor([*completion.prompt, *completion.tokens], device=model.device)
    logits = model(input_ids=ids[None]).logits[0, len(completion.prompt) - 1 : -1].float()
    logprobs = (logits / (completion.sampling.temperature or 1)).log_softmax(-1)
    return logprobs.gather(1, ids[len(completion.prompt) :, None])[:, 0].tolist()


def assert_stock_logprobs(model, completions, tolerance=1e-4):
    assert all(completion.finished for completion in completions)
    for completion in completions:
        torch.testing.assert_close(completion.logprobs, stock_logprobs(model, completion), atol=tolerance, rtol=0)


def watch(model):
    """The shapes of the ids that the model is fed."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes
