import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.engine.kernels.matmul import addmm, float32_bmm

SIDES = st.sampled_from([1, 16, 64, 65, 96, 130])


def matrix(*shape, transposed=False):
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randint(-4, 5, shape, generator=generator).float()  # whole numbers add up exactly in any order
    return values.mT.contiguous().mT if transposed else values


@given(SIDES, SIDES, SIDES, st.booleans(), st.booleans(), st.booleans())
def test_a_product_is_the_same_whichever_kernel_takes_it(rows, inner, columns, flip_left, flip_right, add):
    left, right = matrix(rows, inner, transposed=flip_left), matrix(inner, columns, transposed=flip_right)
    onto = matrix(rows, columns) if add else None
    expected = left @ right + (onto if add else 0)
    assert torch.equal(addmm(onto, left, right), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_batch_is_not_rounded_to_its_factors_precision(dtype):
    left, right = (matrix(*shape).mul(31).to(dtype) for shape in [(3, 65, 96), (3, 96, 64)])
    before = torch.backends.mkldnn.matmul.fp32_precision
    assert torch.equal(float32_bmm(left, right), (left.double() @ right.double()).float())
    assert torch.backends.mkldnn.matmul.fp32_precision == before
