"""Split the frozen decoder layers over the processes, with FSDP2."""

from peft import PeftModel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lora_ffn.distributed.world import World
from lora_ffn.model.layout import find_layout


def shard_base(model: PeftModel, world: World) -> None:
    """Move the model to its device a layer at a time, keeping only this process's share of each.

    The adapters stay whole on every process, so the optimizer and the checkpoints are those of an unsharded run. So do
    the embeddings and the head, which the engines call a different number of times on each process.
    """
    layers = find_layout(model).layers
    split = {p for layer in layers for p in layer.parameters() if not p.requires_grad}
    whole = set(model.parameters()) - split
    for tensor in (*whole, *model.buffers()):
        tensor.data = tensor.data.to(world.device)
    stack = next(module for module in model.modules() if any(layers[0] in c.children() for c in module.children()))
    mesh = init_device_mesh(world.device.type, (world.size,))
    for module in (*layers, stack):
        fully_shard(module, mesh=mesh, ignored_params=whole)
