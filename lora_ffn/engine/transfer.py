"""Copy arrays to the device without making the host wait."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Only a copy from pinned memory is sure not to wait for the work that a GPU has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def additive_mask(masked: np.ndarray, like: Tensor) -> Tensor:
    """-inf where `masked` and 0 elsewhere, with the dtype and device of `like`."""
    return like.new_zeros(masked.shape).masked_fill_(upload(np.ascontiguousarray(masked), like.device), -np.inf)
