"""Writes YAML, and reads YAML or JSON as it is written, keeping each key's line, within limits on size and depth.

Values are built from the parser's events, so that a limit stops the parse and no tag can construct an object.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from steadyrl.core.errors import InputError, SettingError

MAX_SIZE = 2**20
MAX_DEPTH = 64
TOO_LARGE = "is larger than the limit of 1 MB. Keep data in a file of its own, and give the env that file's path."
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
# An env that got the text "no" or "None" would take it as true.
SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_REAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]+)?")
# What a word processor or a web page puts into a config, with the remedy. Such a line is refused, never repaired.
_PASTED = {
    re.compile(r"^\s*```"): "this is a Markdown fence. Remove the line.",
    re.compile(r"^\s*// "): "a comment starts with # and not with //. Change it, or remove the line.",
    re.compile(r"^[\xa0\u2009\u202f]|:[\xa0\u2009\u202f]"): "this has a no-break space. Type a plain one.",
    re.compile(
        r"^[“„‘].*[”“’]$"
    ): "this is in typographic quotes. Type plain ones, or put plain ones round it to keep them.",
}
_WIDTH = 80
_ORDERED_DICT = "!!python/object/apply:collections.OrderedDict"  # as RL Zoo saves a run's hyperparameters


class YamlError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def decode(raw: bytes, name: str) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}:{line}: this is not UTF-8 text. Save the config, YAML or JSON, as UTF-8.") from None


def read_number(text: str) -> int | float | None:
    text = text.lower().replace("−", "-")
    if len(text) > 400:
        return None
    if _WHOLE.fullmatch(text):
        return int(text)
    if re.fullmatch(r"0x[0-9a-f]+|0o[0-7]+", text):
        return int(text, 0)
    if _REAL.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if re.fullmatch(r"[-+]?\.inf|\.nan", text) else None


def read_key(text: str) -> Any:
    number = read_number(text)
    return _CONSTANTS.get(text.lower(), text) if number is None else number


def read_scalar(text: str) -> Any:
    """What an unquoted word means."""
    return None if text == "None" else SWITCH_WORDS.get(text.lower(), read_key(text))


def read_yaml(text: str) -> tuple[Any, dict[str, int]]:
    """The value, in which aliases still share objects, and the line of each dotted key."""
    return _Builder(re.sub(r"\r\n?", "\n", text)).document()  # YAML reads every line break as one character


def _refuse_pasted(text: str, line: int) -> None:
    for form, remedy in _PASTED.items():
        if form.search(text):
            raise YamlError(line, remedy)


class _Builder:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._lines: dict[str, int] = {}
        self._size = 0

    def document(self) -> tuple[Any, dict[str, int]]:
        document = None
        try:
            for event in self._events:
                if isinstance(event, events.DocumentStartEvent):
                    value = self._value(next(self._events), "", 1)
                    if document is not None and value is not None:
                        raise YamlError(_line(event), "a second document starts here. Remove the '---' line.")
                    document = document if value is None else value
        except MarkedYAMLError as error:
            raise self._explain(error) from None
        except (YAMLError, ValueError, AssertionError) as error:
            line = self._text.count("\n", 0, getattr(error, "position", 0)) + 1
            raise YamlError(line, f"this is not YAML text ({str(error).splitlines()[0]}).") from None
        return document, self._lines

    def _value(self, event: Any, path: str, depth: int) -> Any:
        size_before = self._size
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise YamlError(_line(event), f"*{event.anchor} names no complete value above it. If text, quote it.")
            value, size = self._anchors[event.anchor]
            self._size += size
            if self._size > MAX_SIZE:
                raise YamlError(_line(event), f"with its aliases expanded, the config {TOO_LARGE}")
            return value
        tag = str(event.tag or "").replace("tag:yaml.org,2002:", "!!")
        is_dumped = tag in (_ORDERED_DICT, "!!python/tuple") and isinstance(event, events.SequenceStartEvent)
        if not is_dumped and tag not in ("", "!!str", "!!int", "!!float", "!!bool", "!!null", "!!seq", "!!map"):
            raise YamlError(_line(event), f"the tag {tag} is not read: a config holds plain values. Remove the tag.")
        self._size += 1
        if isinstance(event, events.ScalarEvent):
            self._size += len(event.value)
            is_text = tag == "!!str" or (event.style and not tag)
            if not event.style:
                _refuse_pasted(event.value, _line(event))
            value = _join_surrogates(event.value) if is_text else read_scalar(event.value)
        elif depth > MAX_DEPTH:
            raise YamlError(_line(event), f"the config {TOO_DEEP}")
        elif isinstance(event, events.SequenceStartEvent):
            value = self._list(path, depth)
            value = _from_pairs(value, _line(event)) if tag == _ORDERED_DICT else value
        else:
            value = self._mapping(path, depth, inline=bool(event.flow_style))
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _list(self, path: str, depth: int) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            self._lines[f"{path}{len(items)}"] = _line(event)
            items.append(self._value(event, f"{path}{len(items)}.", depth + 1))
        return items

    def _mapping(self, path: str, depth: int, inline: bool) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            line = _line(event)
            if not isinstance(event, events.ScalarEvent):
                raise YamlError(line, "a key must be a single word or number.")
            if not event.style:
                _refuse_pasted(event.value, line)
            name, value_event = _join_surrogates(event.value), next(self._events)
            after_key = self._text[event.end_mark.index : value_event.start_mark.index]
            if inline and ":" not in after_key:  # YAML takes {lr:3} as one key without a value
                remedy = "Write key: value, with a space after the colon, and numbers without commas."
                raise YamlError(line, f"'{name}' has no value. {remedy}")
            value = self._value(value_event, f"{path}{name}.", depth + 1)
            self._size += len(name)
            key = name if event.style else read_key(name)
            if key == "<<" and not event.style:
                sources = value if isinstance(value, list) else [value]
                if not all(isinstance(source, dict) for source in sources):
                    raise YamlError(line, "<< merges only sections of keys.")
                for source in sources:
                    merged = source | merged
            elif key in own:
                first = self._lines.get(f"{path}{key}", line)
                raise YamlError(line, f"{path}{key} is given twice, here and on line {first}. Remove one.")
            else:
                own[key], self._lines[f"{path}{key}"] = value, line
        return merged | own

    def _explain(self, error: MarkedYAMLError) -> YamlError:
        context, lines = error.context or "", self._text.split("\n")
        unclosed = any(words in context for words in ("flow", "quoted", "simple key"))
        mark = (error.context_mark if unclosed else error.problem_mark) or error.problem_mark
        number = min(mark.line if mark else 0, len(lines) - 1)
        for near in (number, max(number - 1, 0)):
            _refuse_pasted(lines[near], near + 1)
            if match := re.match(r"\s*(\w+)(?::|\s*=\s*)([^\s:=][^:]*)$", lines[near]):
                return YamlError(near + 1, f"a key needs a colon and a space. Write {match[1]}: {match[2][:40]}")
        if "\t" in lines[number]:
            return YamlError(number + 1, "this line has a tab where YAML takes only spaces. Use spaces.")
        remedy = "Check that each bracket and quote is closed." if unclosed else "Check the indentation and the colons."
        return YamlError(number + 1, f"this is not valid YAML ({error.problem}). {remedy}")


def _from_pairs(arguments: list[Any], line: int) -> dict[str, Any]:
    match arguments:
        case [list(pairs)] if all(type(it) is list and len(it) == 2 and type(it[0]) is str for it in pairs):
            return dict(pairs)
    raise YamlError(line, "an OrderedDict must hold one list of names and values. Write it as key: value lines.")


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _join_surrogates(text: str) -> str:
    """JSON escapes a rare character as two halves."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_yaml(data: Mapping[Any, Any]) -> str:
    """Text that means the same to every reader, whether it follows YAML 1.1 (PyYAML) or 1.2.

    Keys stay in order and short lists on one line. A value that is not plain data is a SettingError.
    """
    return "".join(f"{line}\n" for line in _block(data, "")) or "{}\n"


def _block(value: Any, path: str) -> Iterator[str]:
    is_mapping = isinstance(value, Mapping)
    for key, item in value.items() if is_mapping else enumerate(value):
        lead = f"{_inline(key, path)}:" if is_mapping else "-"
        inline = _inline(item, f"{path}{key}.")
        if (isinstance(item, Mapping) and item) or (isinstance(item, list | tuple) and len(inline) > _WIDTH):
            yield lead
            yield from (f"  {line}" for line in _block(item, f"{path}{key}."))
        else:
            yield f"{lead} {inline}"


def _inline(value: Any, path: str) -> str:
    match value:
        case np.bool_() | np.integer() | np.floating():
            return _inline(value.item(), path)
        case None:
            return "null"
        case bool() | int():
            return str(value).lower()
        case float():
            # YAML 1.1 takes 1e-05, without a point, as text.
            return re.sub(r"(inf|nan)", r".\1", re.sub(r"^(-?\d+)e", r"\1.0e", repr(value)))
        case str() | PurePath():
            return _text(str(value))
        case list() | tuple():
            return "[" + ", ".join(_inline(item, f"{path}{index}.") for index, item in enumerate(value)) + "]"
        case Mapping():
            pairs = (f"{_inline(key, path)}: {_inline(item, f'{path}{key}.')}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
    raise SettingError(
        path.removesuffix("."), f"is a {type(value).__name__}, which YAML cannot hold. Use numbers, text and lists."
    )


def _text(text: str) -> str:
    is_word = re.fullmatch(r"[A-Za-z/][\w./-]*(:[\w./-]+)*", text, re.ASCII) and text.lower() not in ("y", "n")
    if is_word and read_scalar(text) == text:
        return text
    escaped = (c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text)
    return '"' + "".join(escaped).replace('"', '\\"') + '"'
