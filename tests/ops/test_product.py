"""Our matmul for weights that are not quantized, in each of its kernels and tiles."""

import pytest
import torch

from halolib.ops import product_triton
from halolib.ops.tiling import plain_tiling
from tests.ops.cases import assert_close, each_dtype, randn


def check_product(tokens, outputs, inputs, dtype):
    x, weight = randn(tokens, inputs, dtype=dtype), randn(outputs, inputs, std=inputs**-0.5)
    weight, out = weight.to(dtype), x.new_zeros(tokens + 1, outputs)
    product_triton.matmul(x, weight, out[:tokens])
    assert_close(out[:tokens], (x.float() @ weight.float().T).to(dtype))
    assert not out[tokens].any()


@each_dtype
def test_a_routers_product_for_a_few_tokens_matches_torch(dtype):
    x, weight = randn(2, 40, dtype=dtype), randn(5, 40, dtype=dtype)
    product_triton.matmul(x, weight, out := x.new_empty(2, 5))
    assert_close(out, x @ weight.T)


@each_dtype
def test_a_lone_tokens_product_with_a_small_matrix_matches_torch(dtype):
    x, weight = randn(1, 40, dtype=dtype), randn(515, 40, dtype=dtype)
    product_triton.matmul(x, weight, (out := x.new_zeros(1, 520))[:, :515])
    assert_close(out[:, :515], x @ weight.T)
    assert not out[:, 515:].any()


@pytest.mark.parametrize(("tokens", "inputs"), [(3, 136), (13, 136), (16, 800)])
def test_a_few_float32_tokens_product_with_a_small_matrix_matches_torch(tokens, inputs):
    check_product(tokens, 512 // tokens + 1, inputs, torch.float32)


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(17, 32, 136), (3, 173, 770)])
def test_a_routers_product_for_more_tokens_in_16_bits_matches_torch(tokens, outputs, inputs):
    check_product(tokens, outputs, inputs, torch.half)


@pytest.mark.parametrize("tokens", [33, 100])
def test_a_narrow_matrixs_tokens_are_split_between_two_tiles(tokens):
    assert tokens / 2 <= plain_tiling(tokens, 130).tokens < tokens
    check_product(tokens, 130, 72, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("tokens", [17, 63, 128])
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(32, 2880), (4160, 14336), (6336, 4096), (28800, 4096), (8200, 40)]
)
def test_the_product_matches_torch_at_full_size(tokens, outputs, inputs, dtype):
    check_product(tokens, outputs, inputs, dtype)
