import json
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from steadyrl.core.documents import Document, parse_overrides, to_yaml
from steadyrl.core.errors import InputError

CLEAN = "env: CartPole-v1\nalgorithm:\n  lr: 3e-4\n  name: 'ppo'\nstop: {steps: 100_000}\n"
DATA = {"env": "CartPole-v1", "algorithm": {"lr": 0.0003, "name": "ppo"}, "stop": {"steps": 100000}}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        (tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Document.read("a.yaml")

    return read


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be without bom": CLEAN.encode("utf-16-be"),
    "utf-16-le without bom": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "json": json.dumps(DATA, separators=(",", ":")),
    "json with tabs": json.dumps(DATA, indent="\t"),
    "document marks": f"---\n{CLEAN}---\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED[form]).data == DATA


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("1E6", 1000000.0),
        ("−.5", -0.5),
        ("010", 10),
        ("1:30", "1:30"),
        ("2026-01-02", "2026-01-02"),
        ("no", False),
        ("'no'", "no"),
        ("None", None),
        ("none", "none"),
        ("-.inf", -math.inf),
        ("env.py:make", "env.py:make"),
        ('"a “b” c"', "a “b” c"),
        ('"\\ud83d\\ude00"', "😀"),
        ("[[0,1e-4],[1_000,0]]", [[0, 0.0001], [1000, 0]]),
        ("a “b” c", "a “b” c"),
        ("a\xa0b", "a\xa0b"),
        ("{a: , 1: b}", {"a": None, 1: "b"}),
    ],
)
def test_a_value_means_the_same_in_a_file_and_on_the_command_line(read, text, value):
    for found in read(f"x: {text}").data, parse_overrides([f"x={text}"]):
        assert repr(found) == repr({"x": value})


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
DEEP_ALIASES = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))
BAD = {
    r"a.yaml:4: a.lr is given twice, here and on line 2": "a:\n  lr: 1\n  b: 2\n  lr: 3\n",
    r"a.yaml:1: x is given twice": '{"x": 1, "x": 2}',
    r"a.yaml:1: the tag !!python/name:math.pi": "a: !!python/name:math.pi",
    r"a.yaml:2: .*Write seed: 3": "env: x\nseed:3\nb: 1\n",
    r"a.yaml:2: .*Write seed: 4": "env: x\nseed = 4\nb: 1\n",
    r"a.yaml:2: .*bracket": "env: x\nb: [1, 2\nc: 3\n",
    r"a.yaml:3: .*tab": "a:\n  b: 1\n\tc: 2\n",
    r"a.yaml:1: '000' has no value": "stop: {steps: 100,000}",
    r"a.yaml:2: a second document": "a: 1\n---\na: 2\n",
    r"a.yaml:1: \*a names no complete value": "a: &a [*a]",
    r"a.yaml:2: this is not YAML text": "a: 1\nb: \x01",
    r"a.yaml must hold settings": "- 1",
    r"a.yaml:1: this is not UTF-8 text": b"\x81\x8d\x00\xff",
    r"a.yaml:2: this is not UTF-8 text.*as UTF-8": "a: 1\nb: 数据".encode("gbk"),
    r"a.yaml:3: this line has a tab where": CLEAN.replace("  ", "\t"),
    r"a.yaml:1: this line has a tab": CLEAN.replace(": ", ":\t"),
    r"a.yaml:1: this has a no-break space": CLEAN.replace(" ", "\xa0"),
    r"a.yaml:4: this is in typographic quotes": CLEAN.replace("'ppo'", "“ppo”"),
    r"a.yaml:5: 'steps:100_000' has no value.*space after the colon": CLEAN.replace("steps: ", "steps:"),
    r"a.yaml:1: this is a Markdown fence": f"```yaml\n{CLEAN}```\n",
    r"a.yaml:1: a comment starts with #": f"// a run\n{json.dumps(DATA)}",
    r"a.yaml is larger than the limit of 1 MB": "#" * (2**20 + 1),
    r"aliases expanded.*1 MB": BOMB,
    r"a.yaml:65: .*deeper than the limit of 64": "".join(f"{' ' * n}a:\n" for n in range(900)),
    r"a.yaml is nested deeper": DEEP_ALIASES,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, message):
    with pytest.raises(InputError, match=message):
        read(BAD[message])


@pytest.mark.parametrize("text", ["a = 7\n// 2\n", "```\ncode\n```\n", "“quoted”\n", "a:\tb\xa0c:[1]\n"])
def test_a_block_of_text_is_kept_as_it_is_written(read, text):
    assert read("script: |\n" + "".join(f"  {line}\n" for line in text.splitlines())).data == {"script": text}


def test_depth_64_is_allowed(read):
    assert repr(read("a: " + "[" * 63 + "]" * 63).data).count("[") == 63


def test_a_missing_file_suggests_its_neighbour(read):
    read(CLEAN)
    with pytest.raises(InputError, match=r"a.yml does not exist. Did you mean a.yaml"):
        Document.read("a.yml")


def test_aliases_and_merges_are_copies(read):
    data = read("a: &a {x: [1], y: 1}\nb: *a\nc: {<<: *a, y: 2}").data
    data["a"]["x"].append(2)
    assert (data["b"], data["c"]) == ({"x": [1], "y": 1}, {"x": [1], "y": 2})


def test_where_names_the_line_or_the_override(read, tmp_path):
    original = read(CLEAN)
    document = original.overridden({"algorithm.gamma": 0.9, "stop": {"minutes": 1}, "model.hidden": [8]})
    keys = "algorithm.lr", "algorithm.absent", "absent", "algorithm.gamma", "stop.steps", "model"
    assert [document.where(key) for key in keys] == ["a.yaml:3", "a.yaml:2", "a.yaml", *["command line"] * 3]
    assert (document.data["stop"], document.data["model"]) == ({"minutes": 1}, {"hidden": [8]})
    assert (original.data, document.folder) == (DATA, tmp_path)


def test_an_override_turns_a_bare_name_into_a_section_and_finds_number_keys():
    document = Document.of({"algorithm": "ppo", "levels": {1: "a"}, "seed": 1})
    data = document.overridden({"algorithm.lr": 1, "levels.1": "b"}).data
    assert data == {"algorithm": {"name": "ppo", "lr": 1}, "levels": {1: "b"}, "seed": 1}
    with pytest.raises(InputError, match="seed has no keys"):
        document.overridden({"seed.x": 1})


@pytest.mark.parametrize("argument", ["lr", "=3", "lr=", "lr=[1"])
def test_a_malformed_override_is_refused(argument):
    with pytest.raises(InputError, match=r"^command line: "):
        parse_overrides([argument])


def test_a_dict_is_copied_with_plain_numbers_and_its_callables():
    original = {"env": len, "a": {"b": [np.float32(0.5)]}}
    document = Document.of(original)
    original["a"]["b"].append(original)
    assert repr(document.data) == repr({"env": len, "a": {"b": [0.5]}})
    assert document.where("a.b") == "config"
    with pytest.raises(InputError, match="deeper"):
        Document.of(original)


TEXT = st.text(max_size=8) | st.sampled_from(
    ["no", "y", "None", "1e3", "1:30", "<<", "a:b", "2026-01-02", "“a”", "\xa0"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=80, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.dictionaries(TEXT, VALUES, max_size=3))
def test_written_yaml_means_the_same_to_every_reader(read, data):
    text = to_yaml(data)
    assert repr(read(text).data) == repr(data)
    assert YAML(typ="safe", pure=True).load(text) == data
    assert pytest.importorskip("yaml").safe_load(text) == data


def test_written_yaml_keeps_order_and_short_lists_inline():
    hidden = [64, 64]
    assert to_yaml({"z": {"lr": 1e-5, "a": hidden}, "b": hidden}) == "z:\n  lr: 1.0e-05\n  a: [64, 64]\nb: [64, 64]\n"
    with pytest.raises(InputError, match=r"a\.b is a set"):
        to_yaml({"a": {"b": {1}}})
