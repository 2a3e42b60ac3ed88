import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.engine.kernels import matmul as module
from lora_ffn.engine.kernels.matmul import addmm, bmm

SIDES = st.sampled_from([1, 16, 64, 65, 96, 130])


@pytest.fixture(scope="module", autouse=True, params=[1, 2, 3])
def threads(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: request.param)
        patch.setattr(module, "prefers_onednn", lambda: False)
        patch.setattr(module, "WORTH_SHARING", 0)
        yield


def matrix(*shape, transposed=False):
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randint(-4, 5, shape, generator=generator).float()  # whole numbers add up exactly in any order
    return values.mT.contiguous().mT if transposed else values


@given(SIDES, SIDES, SIDES, st.booleans(), st.booleans(), st.booleans())
def test_a_product_is_the_same_however_it_is_shared_out(rows, inner, columns, flip_left, flip_right, add):
    left, right = matrix(rows, inner, transposed=flip_left), matrix(inner, columns, transposed=flip_right)
    onto = matrix(rows, columns) if add else None
    expected = left @ right + (onto if add else 0)
    assert torch.equal(addmm(onto, left, right), expected)


@given(st.integers(1, 7), SIDES, SIDES, SIDES, st.booleans())
def test_a_batch_is_the_same_however_it_is_shared_out(count, rows, inner, columns, flip):
    left, right = matrix(count, rows, inner, transposed=flip), matrix(count, inner, columns, transposed=not flip)
    assert torch.equal(bmm(left, right), left @ right)
