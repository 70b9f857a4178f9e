"""Unpack a quantized projection from its checkpoint's layout, on the model's device."""

import torch
from torch import Tensor

from halolib.errors import HaloError
from halolib.models.loaders.quantized_tensors import NIBBLES, StoredMatrix
from halolib.models.loaders.weights_file import StoredTensor, read_tensor
from halolib.ops.quantized import Rounded

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight outputs
_ONE_EACH = 0x11111111
_MIDDLE = 8  # compressed-tensors' values are signed, and packed with this added
_FP8_NAN = 0x7F  # with either sign


def read_rounded(matrix: StoredMatrix, device: torch.device) -> Rounded:
    """Read a whole projection, with its columns in `matrix.order`."""
    (values, scales, zeros), rows = _read_module(matrix, device), matrix.rows
    return Rounded(values[rows], scales[rows], None if zeros is None else zeros[rows])


def read_dequantized(matrix: StoredMatrix, device: torch.device) -> Tensor:
    """Read a whole projection in float32, with its columns in the model's own order."""
    (values, scales, zeros), inputs = read_rounded(matrix, device), matrix.size[1]
    group = torch.arange(inputs, device=device) // (matrix.scheme.format.group or inputs)
    weight = (values.float() - (0 if zeros is None else zeros[:, group])) * scales[:, group]
    return weight if matrix.order is None else weight[:, matrix.order.argsort()]


def _read_module(matrix: StoredMatrix, device: torch.device) -> Rounded:
    def read(stored: StoredTensor) -> Tensor:
        return read_tensor(stored, any_dtype=True).to(device)

    (outputs, inputs), layout = matrix.size, matrix.scheme.layout
    values, scales = read(matrix.values), read(matrix.scales).float()
    if not scales.isfinite().all():
        raise _not_finite(matrix.scales)
    if layout == "fp8":
        if (values.view(torch.uint8) & _FP8_NAN).max() == _FP8_NAN:
            raise _not_finite(matrix.values)
        blocks = scales.view(-1, matrix.scheme.format.groups(inputs))
        rows = min(matrix.scheme.block_rows or outputs, outputs)
        return Rounded(values, blocks.repeat_interleave(rows, 0)[:outputs])
    if matrix.zeros is None:
        values, zeros = _nibbles(values), torch.full_like(scales, _MIDDLE)
    elif layout == "pack-quantized":
        values, zeros = _nibbles(values), read(matrix.zeros)
        zeros = zeros.float() + _MIDDLE if zeros.dtype == torch.int8 else _nibbles(zeros.T).T
    elif layout == "awq":
        values, zeros = (_awq_nibbles(words).T for words in (values, read(matrix.zeros)))
        scales = scales.T
    else:
        # GPTQ's first format subtracts 1 from each zero point. GPTQModel does it to the whole
        # word, so a zero point of 0 borrows from the next, and only a sum of words undoes that.
        words = read(matrix.zeros) + (_ONE_EACH if layout == "gptq" else 0)
        values, scales, zeros = _nibbles(values.T), scales.T, _nibbles(words).T
    columns = slice(inputs) if matrix.order is None else matrix.order.to(device)
    return Rounded(values[:outputs, columns].contiguous(), scales, zeros[:outputs].float())


def _nibbles(words: Tensor) -> Tensor:
    """Split [rows, words] of int32 into [rows, 8 * words] of uint8, lowest bits first."""
    pairs = words.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 1).view(len(words), -1)


def _awq_nibbles(words: Tensor) -> Tensor:
    return _nibbles(words).unflatten(1, (-1, NIBBLES))[..., _AWQ_NIBBLES].flatten(1)


def _not_finite(stored: StoredTensor) -> HaloError:
    return HaloError(
        f"{stored.path}: {stored.key} holds NaN or infinite values; download the model again, or "
        "quantize it again"
    )
