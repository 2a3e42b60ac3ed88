"""Copy arrays to the device without making the host wait."""

import numpy as np
import torch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A blocking copy would wait for all queued work. CUDA stages the bytes before it returns, so `array` may go."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
