"""The C expression of each element-by-element operator. Names in braces are those of the operator's schema."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch

from steadyrl.compiler.graph import View

# A dtype's C type in memory, and the one that its arithmetic is done in. kernel.h defines them.
C_TYPES = {
    torch.float32: ("float", "float"),
    torch.float64: ("double", "double"),
    torch.bfloat16: ("u16", "float"),
    torch.int64: ("i64", "i64"),
    torch.int32: ("int", "int"),
    torch.int16: ("short", "short"),
    torch.int8: ("i8", "i8"),
    torch.uint8: ("u8", "u8"),
    torch.bool: ("u8", "int"),
}


def cast(expression: str, dtype: torch.dtype) -> str:
    return f"(({expression}) != 0)" if dtype == torch.bool else f"(({C_TYPES[dtype][1]})({expression}))"


def literal(value: float) -> str:
    if isinstance(value, int):
        return f"(i64){value % 2**64}ULL"
    special = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
    return special.get(repr(value), repr(value))


def power(arguments: dict[str, Any]) -> str:
    x = "{self}"
    simple = {0: "1", 1: x, 2: f"{x} * {x}", 3: f"{x} * {x} * {x}", 0.5: f"SQRT({x})", -0.5: f"1 / SQRT({x})"}
    simple |= {-1: f"1 / {x}", -2: f"1 / ({x} * {x})"}
    return simple.get(arguments["exponent"], "POW({self}, {exponent})")


def clamp(arguments: dict[str, Any]) -> str:
    raised = "{self}" if arguments.get("min") is None else "MAX({self}, {min})"
    return raised if arguments.get("max") is None else f"MIN({raised}, {{max}})"


def elu(arguments: dict[str, Any]) -> str:
    expm1 = "EXPM1_NEGATIVE" if arguments["input_scale"] > 0 else "EXPM1"
    return f"{{self}} > 0 ? {{self}} * {{scale}} : {expm1}({{self}} * {{input_scale}}) * {{alpha}} * {{scale}}"


def loss_backward(slope: str) -> Callable[[dict[str, Any]], str]:
    def expression(arguments: dict[str, Any]) -> str:
        shape = torch.Size(max(pair) for pair in zip(arguments["self"].shape, arguments["target"].shape))
        return f"{slope} * {{grad_output}} / {prod(shape) if arguments['reduction'] == 1 else 1}"

    return expression


def nan_to_num(arguments: dict[str, Any]) -> str:
    limit = torch.finfo(arguments["self"].dtype).max
    defaults = {"nan": 0.0, "posinf": limit, "neginf": -limit}
    nan, high, low = (literal(value) if arguments[key] is None else f"{{{key}}}" for key, value in defaults.items())
    bounded = f"{{self}} == INF ? {high} : {{self}} == -INF ? {low} : {{self}}"
    return f"{{self}} != {{self}} ? {nan} : {bounded}"


def division(result: str, arguments: dict[str, Any]) -> str | None:
    """A division with a remainder. Whole numbers are left to PyTorch unless the divisor cannot make C trap."""
    x, y = arguments["self"], arguments["other"]
    if any(isinstance(it, float) or (isinstance(it, View) and it.dtype.is_floating_point) for it in (x, y)):
        rest = "BUILTIN(fmod, {self}, {other})"
        quotient = f"({{other}} == 0 ? {{self}} / {{other}} : RINT(({{self}} - {rest}) / {{other}}))"
    elif isinstance(y, int) and x.dtype != torch.bool and 0 < y <= torch.iinfo(x.dtype).max:
        rest, quotient = "({self} % {other})", "{self} / {other}"
    else:
        return None
    rounds_up = f"(({rest} != 0) & (({rest} < 0) != ({{other}} < 0)))"  # as C rounds towards zero
    return result.format(rest=rest, quotient=quotient, rounds_up=rounds_up)


Table = dict[str, str | Callable[[dict[str, Any]], str | None]]
ERROR = "({self} - {target})"
SHIFT_FITS = "(u64){other} < 8 * sizeof({self})"
OF_LIBM = "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "erf", "log2", "log10", "trunc"

# Computed in the type that their operands promote to.
PREDICATES: Table = {
    "eq": "{self} == {other}",
    "ne": "{self} != {other}",
    "lt": "{self} < {other}",
    "le": "{self} <= {other}",
    "gt": "{self} > {other}",
    "ge": "{self} >= {other}",
    "isnan": "{self} != {self}",
    "isinf": "ABS({self}) == INF",
    "logical_not": "{self} == 0",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_or": "({self} != 0) | ({other} != 0)",
    "logical_xor": "({self} != 0) ^ ({other} != 0)",
}

# The rest are computed in the result's type.
ANY_TYPE: Table = {
    **dict.fromkeys(["clone", "_to_copy"], "{self}"),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], "0"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], "1"),
    **dict.fromkeys(["full", "full_like", "new_full"], "{fill_value}"),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], clamp),
    **dict.fromkeys(["sign", "sgn"], "({self} > 0) - ({self} < 0)"),
    "copy": "{src}",
    "fill": "{value}",
    "scalar_tensor": "{s}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "abs": "ABS({self})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "maximum": "MAX({self}, {other})",
    "minimum": "MIN({self}, {other})",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "relu": "{self} < 0 ? 0 : {self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "bitwise_left_shift": f"{SHIFT_FITS} ? (u64){{self}} << {{other}} : 0",
    "bitwise_right_shift": f"{SHIFT_FITS} ? {{self}} >> {{other}} : -({{self}} < 0)",
    "fmod": partial(division, "{rest}"),
    "remainder": partial(division, "{rounds_up} ? {rest} + {{other}} : {rest}"),
    "floor_divide": partial(division, "{quotient} - {rounds_up}"),
    "bitwise_not": lambda arguments: "!{self}" if arguments["self"].dtype == torch.bool else "~{self}",
}

# The result is one of the tensors' elements, or zero.
PICKS = "clone", "_to_copy", "copy", "relu", "threshold_backward", "where", "maximum", "minimum"

FLOAT_ONLY: Table = {
    **{name: name.upper() + "({self})" for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "floor", "ceil")},
    **{name: f"BUILTIN({name}, {{self}})" for name in OF_LIBM},
    **{name: f"BUILTIN({name}, {{self}}, {{other}})" for name in ("atan2", "hypot")},
    "div": lambda arguments: None if arguments.get("rounding_mode") else "{self} / {other}",
    "round": lambda arguments: None if arguments.get("decimals") else "RINT({self})",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / SQRT({self})",
    "pow": power,
    "nan_to_num": nan_to_num,
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "ABS({weight}) < 0.5f ? {self} + {weight} * ({end} - {self}) : {end} - ({end} - {self}) * (1 - {weight})",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid": "SIGMOID({self})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "silu": "{self} * SIGMOID({self})",
    "silu_backward": "{grad_output} * SIGMOID({self}) * (1 + {self} * (1 - SIGMOID({self})))",
    "softplus": "{self} * {beta} > {threshold} ? {self} : LOG1P(EXP({self} * {beta})) / {beta}",
    "softplus_backward": "{self} * {beta} > {threshold} ? {grad_output} : {grad_output} * SIGMOID({self} * {beta})",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "leaky_relu_backward": "{self} > 0 ? {grad_output} : {grad_output} * {negative_slope}",
    "elu": elu,
    "elu_backward": "{grad_output} * ({self_or_result} <= 0 ? {input_scale} * ({is_result} ? {self_or_result}"
    " + {alpha} * {scale} : {alpha} * {scale} * EXP({self_or_result} * {input_scale})) : {scale})",
    "mse_loss": f"{ERROR} * {ERROR}",
    "mse_loss_backward": loss_backward(f"2 * {ERROR}"),
    "huber_loss": f"HUBER(ABS({ERROR}), {{delta}})",
    "huber_loss_backward": loss_backward(f"MIN(MAX({ERROR}, -{{delta}}), {{delta}})"),
    "smooth_l1_loss": f"ABS({ERROR}) < {{beta}} ? {ERROR} * {ERROR} / 2 / {{beta}} : ABS({ERROR}) - {{beta}} / 2",
    "smooth_l1_loss_backward": loss_backward(f"MIN(MAX({ERROR} / {{beta}}, -1), 1)"),
}
