"""The Python that RL Zoo's files hold as text, such as `dict(activation_fn=nn.ReLU)`. It is parsed, and never run."""

import ast
from dataclasses import dataclass
from typing import Any

from steadyrl.core.errors import SettingError

_LONGEST = 10_000


@dataclass(frozen=True)
class Code:
    """What only running it could give a value."""

    text: str

    def __repr__(self) -> str:
        return self.text


def parsed(key: str, text: str) -> Any:
    """A dotted name becomes text."""
    if len(text) > _LONGEST:
        raise SettingError(key, f"has {len(text):,} characters, and the limit is {_LONGEST:,}.")
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
        raise SettingError(key, f"is not valid Python: {cause}. Write it as in dict(net_arch=[64, 64]).") from None


def holds_code(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Code) or callable(value) or any(map(holds_code, inner))


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
            return {str(_value(key)): _value(value) for key, value in zip(keys, values) if key}
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(it.arg for it in keywords):
            return {keyword.arg: _value(keyword.value) for keyword in keywords}
    text = ast.unparse(node)
    return text if all(map(str.isidentifier, text.split("."))) else Code(text)
