"""Whitened coordinates for an adapted matrix's input, and for the gradient of its output.

An FFN's inputs have a few huge directions, on which plain updates of A spend themselves. P takes an input x to
coordinates in which every direction has about the same variance, and is never formed:

    P = (I + U diag(boost) Uᵀ) diag(channels)
"""

from typing import NamedTuple

import torch
from torch import Tensor

DIRECTIONS = 64  # whitened one by one; the others share their mean variance
DAMPING = 0.1  # added to each variance, as a share of their mean without outliers
OUTLIER = 3  # times the median norm
MEMORY = 0.95  # the weight that a step's output variances still have in the next


class Whitening(NamedTuple):
    """For one matrix, or with a leading dimension for several."""

    channels: Tensor  # [1, in]
    basis: Tensor  # [in, directions] U
    boost: Tensor  # [1, directions]

    @classmethod
    def of(cls, x: Tensor) -> "Whitening":
        """From inputs [tokens, in]. Scaling them by c scales P by 1 / c.

        A row's first token can be huge in a few channels, and every later token attends to it. It counts in full in
        those channels, so that the adapter changes it little, but not in the damping, which would then drown the rest.
        """
        variances = x.square().mean(0, keepdim=True)
        damping = DAMPING * usual_variance(x.norm(dim=1), x.shape[1])
        channels = (variances + damping).where(variances.any(), 1).rsqrt()
        x = x * (channels / len(x) ** 0.5)
        count = min(DIRECTIONS, x.shape[1] // 2, len(x))
        _, singular, basis = torch.svd_lowrank(x, q=min(count + 8, *x.shape))
        top = singular[None, :count].square()
        # A token that is huge in all channels has left the others with less than their usual share of the variance.
        damping = DAMPING * (usual_variance(x.norm(dim=1), x.shape[1]) / x.square().mean()).nan_to_num(1)
        rest = ((x.square().sum() - top.sum()).clamp(min=0) / (x.shape[1] - count) + damping).rsqrt()
        return cls(channels * rest, basis[:, :count], (top + damping).rsqrt() / rest - 1)

    def gradient(self, rows: Tensor) -> Tensor:
        """rows Pᵀ: a gradient of A, in whitened coordinates."""
        return self._turned(rows * self.channels)

    def weights(self, rows: Tensor) -> Tensor:
        """rows P: what acts on x as `rows` act on P x."""
        return self._turned(rows).mul_(self.channels)

    def _turned(self, rows: Tensor) -> Tensor:
        return ((rows @ self.basis).mul_(self.boost) @ self.basis.mT).add_(rows)


def usual_variance(norms: Tensor, width: int) -> Tensor:
    """The mean square of the entries of tokens with these norms. None counts for more than `OUTLIER` medians."""
    return norms.fmin(OUTLIER * norms.where(norms > 0, torch.nan).nanmedian()).square().mean() / width


def output_scales(variances: Tensor, gradient: Tensor) -> Tensor:
    """Q's diagonal [..., out, 1], once B's `gradient` [..., out, rank] has been added to the running `variances`.

    The loss is far more sensitive to a few outputs than to the rest, so a step that moves those less does less harm.
    Each step's variances count as shares of their mean, so that the large first gradients do not outweigh later ones.
    """
    variances.mul_(MEMORY).add_(_shares(gradient.norm(dim=-1, keepdim=True).square_()))
    return (_shares(variances) + DAMPING).rsqrt_()


def _shares(values: Tensor) -> Tensor:
    return values / values.mean(-2, keepdim=True).clamp(min=1e-30)
