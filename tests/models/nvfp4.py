"""NVFP4 by the format's definition, in float64, with none of torch's narrow types."""

import torch


def _floats(exponent_bits, mantissa_bits):
    """The value of every code of a signed type."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    magnitudes = [
        (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor(magnitudes + [-value for value in magnitudes], dtype=torch.float64)


def dequantise_nvfp4(values, scales, factor):
    codes = torch.stack([values % 16, values // 16], 2).flatten(1).long()
    blocks = _floats(4, 3)[scales.view(torch.uint8).long()]
    return _floats(2, 1)[codes] * blocks[:, torch.arange(codes.shape[1]) // 16] * factor


def random_nvfp4(count, rows, columns):
    """Values, scales and factors of matrices that keep activations near 1. No factor is a power of two."""
    values = torch.randint(256, (count, rows, columns // 2), dtype=torch.uint8)
    scales = torch.randint(104, 127, (count, rows, columns // 16), dtype=torch.uint8)
    return values, scales.view(torch.float8_e4m3fn), (1 + torch.rand(count)) * columns**-0.5 / 1000
