"""Keeps passwords, tokens and keys out of whatever is made to be shared."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "<hidden>"

_ALWAYS = re.compile(
    r"passw(or)?d|(db|user|admin|smtp|proxy|ftp)(pass|pwd?)$|passphrase|passcode|secret|credential|api_?key|authori[sz]ation|webhook"
)
_AS_A_WORD = re.compile(r"(^|_)(pass|pwd?|pin|o?auth|bearer|cookies?|creds|dsn|login|jwt|pat)($|_)")
_KEY_OWNERS = "api|access|private|licen[sc]e|account|app|client|auth|ssh|signing|encryption|subscription|service|master"
_AT_THE_END = re.compile(
    rf"(token|signature|(^|_)sig|session_?id|({_KEY_OWNERS})_?keys?(_id)?|(api|access)_tokens)(_?\d+)?$"
)
_NUMERIC = re.compile(r"passw(or)?d|passcode|(^|_)(pin|pwd|secret|api_?key|(api|access|auth)_token)$")
_OF_A_VOCABULARY = re.compile(r"(^|_)(pad|eos|bos|unk|mask|sep|cls|start|end|stop)_token$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{12,}")
_SHORTEST = 4  # of a secret that is also looked for in other text

# In each, the last group is the secret.
_IN_TEXT = [
    re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)"),
    re.compile(r"(://[^\s/:@]*:)(?!\d+/)([^\s@]+)(?=@)"),
    re.compile(r"((?<![^\s=])[\w.-]+:)([^\s/:@]+)(?=@[\w.-]+)"),  # a proxy or a remote, without a scheme
    re.compile(r"(://)([^\s/:@]{12,})(?=@)"),
    re.compile(r"\b((?:Bearer|Basic|Token) )((?=\S*[\d=_-])[\w.~+/=-]{8,})"),
    re.compile(r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)([\w/-]+)"),
    re.compile(
        r"(?<![\w-])()((?:sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza|eyJ)(?=\S*[A-Z\d])[\w.-]{16,})"
    ),
    re.compile(r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----)(.+?)(?=-----END|$)"),
]
_VALUE = r"""("[^"]*"|'[^']*'|[^\s&;,'"]+)"""
_NAME = r"(?<![\w.-])([\w.-]{1,80})"
_ASSIGNED = re.compile(rf"""(?=({_NAME}(?:["']?(?: ?= ?|: ?(?=["'])| from (?=\S+ to )))){_VALUE}(?: to {_VALUE})?)""")
_FLAG_OR_HEADER = re.compile(rf"""(?m)(?=((?:(?<!\S)--([\w-]+) |^ *([\w-]+): (?:\w+ (?=\S+$))?)){_VALUE})""")


class Secrets:
    """Those of some configs and of the environment: known by the name of their setting, or by their form."""

    def __init__(self, *configs: Any) -> None:
        found = {secret for config in configs for secret in _secrets_in(config, "")}
        named = (it for name, it in os.environ.items() if name not in ("PWD", "OLDPWD") and _is_secret(name, it))
        found |= {value for value in named if _RANDOM.fullmatch(value) and not value.startswith("/")}
        found |= {form for it in found for form in (unquote(it), repr(it)[1:-1])}
        known = sorted((it for it in found if len(it) >= _SHORTEST and it != HIDDEN), key=len, reverse=True)
        patterns = (re.escape(it) if len(it) >= 8 else rf"(?<!\w){re.escape(it)}(?!\w)" for it in known)
        self._known = re.compile("|".join(patterns) or r"(?!)")

    def hidden(self, value: Any, name: str = "") -> Any:
        """A copy of a config, or of the part of one that is called `name`."""
        if _is_secret(name, value):
            return HIDDEN
        if isinstance(value, Mapping):
            return {key: self.hidden(inner, own) for key, own, inner in _children(value, name)}
        if isinstance(value, list | tuple):
            return [self.hidden(inner, own) for _, own, inner in _children(value, name)]
        return self.scrubbed(value) if isinstance(value, str) else value

    def scrubbed(self, text: str) -> str:
        text = self._known.sub(HIDDEN, text)
        for start, end in _merged(_spans(text)):
            text = text[:start] + HIDDEN + text[end:]
        return text

    def hidden_in_event(self, event: Mapping[str, Any]) -> dict[str, Any]:
        """Its figures stay, whatever they are called."""
        own = Secrets(event["changes"]) if "changes" in event else self
        texts = {key: it for key, it in event.items() if isinstance(it, str) and key not in ("kind", "code", "policy")}
        changes = {"changes": self.hidden(event["changes"])} if "changes" in event else {}
        return {**event, **{key: own.scrubbed(self.scrubbed(text)) for key, text in texts.items()}, **changes}


def _is_secret(name: str, value: Any) -> bool:
    if not name or isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        return False
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()
    if isinstance(value, int):
        return bool(_NUMERIC.search(words))
    if _ALWAYS.search(words) or _AS_A_WORD.search(words):
        return True
    if _AT_THE_END.search(words):
        return not _OF_A_VOCABULARY.search(words)
    return bool(re.search(r"(key|(^|_)token_\w+|tokens|licen[sc]e)s?$", words) and _RANDOM.fullmatch(value))


def _children(value: Any, name: str) -> Iterator[tuple[Any, str, Any]]:
    """Each with the name by which it is judged: all within `credentials` is secret, as is what follows `--token`."""
    inherited = name if _is_secret(name, "text") else ""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield key, inherited or (name if str(key).startswith("$") else str(key)), inner
        return
    for index, inner in enumerate(value):
        before = value[index - 1] if index and isinstance(value[index - 1], str) else ""
        is_label = re.fullmatch(r"--?[\w-]+" if len(value) > 2 else r"[\w-]+", before)
        yield index, inherited or (before if is_label else name), inner


def _secrets_in(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for _, own, inner in _children(value, name):
            yield from _secrets_in(inner, own)
        return
    if _is_secret(name, value):
        yield str(value)
    if isinstance(value, str):
        yield from (value[start:end].strip("\"'") for start, end in _spans(value))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _IN_TEXT:
        yield from (match.span(2) for match in pattern.finditer(text))
    for match in _ASSIGNED.finditer(text):
        if _is_secret(match[2].rpartition(".")[2], match[3].strip("\"'")):
            yield match.span(3)
            if match[4] and match[1].endswith(" from "):
                yield match.span(4)
    for match in _FLAG_OR_HEADER.finditer(text):
        if _is_secret(match[2] or match[3], match[4]):
            yield match.span(4)


def _merged(spans: Iterator[tuple[int, int]]) -> list[tuple[int, int]]:
    """Without overlaps, the last first."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged[::-1]
