"""Gives Triton's interpreter the GPU's arithmetic for narrow floats, and speeds it up.

As shipped it truncates to bfloat16, misrounds to e4m3, and multiplies bfloat16 matrices as integers.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {
    "fp32": (torch.float32, np.int32),
    "fp16": (torch.float16, np.int16),
    "bf16": (torch.bfloat16, np.int16),
    "fp8e4nv": (torch.float8_e4m3fn, np.uint8),
}


def _convert(data, source, target, rounding_mode=None):
    (source_type, source_bits), (target_type, _) = _TYPES[source.name], _TYPES[target.name]
    values = (
        torch.from_numpy(np.frombuffer(data.tobytes(), source_bits).copy()).view(source_type).to(target_type)
    )
    return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _dot(self, a, b, accumulator, *precision):
    left, right = (_convert(x.data, x.dtype, tl.float32).view(np.float32) for x in (a, b))
    return interpreter.TensorHandle(left @ right + accumulator.data, accumulator.dtype.scalar)


def use_hardware_rounding():
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_dot = _dot


def skip_idle_work():
    """Half of its time goes to overflow checks that only debug mode reads, and to patching at every call."""
    builder, patch, launch = (
        interpreter.interpreter_builder,
        interpreter._patch_lang,
        interpreter.GridExecutor.__call__,
    )
    builder.options, patched = dataclasses.replace(builder.options, sanitize_overflow=False), {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
