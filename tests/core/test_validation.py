from typing import Annotated, Any, Literal

import pytest
from pydantic import Field, PositiveInt, field_validator, model_validator

from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.settings import Live, Scheduled, Settings
from steadyrl.core.validation import located, validate


class Replay(Settings):
    capacity: int = Field(100, ge=1, le=10_000_000)
    start: int = 0

    @model_validator(mode="after")
    def fits(self):
        if self.start > self.capacity:
            raise SettingError("start", "is beyond the capacity.")
        return self


class Example(Settings):
    lr: Annotated[Scheduled, Live(least=0)] = 0.1
    target_kl: Annotated[Scheduled, Live(optional=True)] = 0.1
    gamma: float = 0.9
    normalize: bool = True
    activation: Literal["tanh", "relu", "none", "off"] = "tanh"
    threads: PositiveInt | Literal["auto"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    hidden: tuple[PositiveInt, ...] = (64,)
    name: str | None = "a"
    replay: Replay = Replay(capacity=7)
    spare: Replay | None = Replay()
    policies: dict[str, Replay] = Field(default_factory=dict)
    env_config: dict[str, Any] = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def is_short(cls, name):
        if name == "long":
            raise ValueError("must be short")
        if name == "odd":
            raise SettingError("gamma", "does not suit that name.")
        return name


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("lr", "3e-4", 0.0003),
        ("lr", [[0, 1], [1e3, 0]], ((0, 1.0), (1000, 0.0))),
        ("target_kl", "none", None),
        ("threads", 1e6, 1000000),
        ("threads", "AUTO", "auto"),
        ("compile", "Off", False),
        ("normalize", "yes", True),
        ("activation", "ReLU", "relu"),
        ("activation", None, "none"),
        ("activation", False, "off"),
        ("name", "None", None),
        ("replay", None, Replay(capacity=7)),
        ("spare", None, None),
        ("policies", {0: None}, {"0": Replay()}),
        ("env_config", None, {}),
        ("env_config", {"a": "none", "b": "5", "c": None}, {"a": "none", "b": "5", "c": None}),
    ],
)
def test_a_value_is_read_as_it_was_meant(key, written, meant):
    assert repr(getattr(validate(Example, {key: written}), key)) == repr(meant)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"lr": "fast"}, "a.lr is 'fast', but it must be a number, or a schedule such as"),
        ({"lr": True}, "a.lr is true, but it must be a number"),
        ({"gamma": True}, "a.gamma is true, but it must be a number."),
        ({"gamma": None}, "a.gamma is empty, but it must be a number."),
        ({"gamma": float("nan")}, "a.gamma is nan, but it must be a finite number."),
        ({"normalize": 1}, "a.normalize is 1, but it must be true or false."),
        ({"threads": 0}, "a.threads is 0, but it must be greater than 0."),
        ({"threads": 1.5}, "a.threads is 1.5, but it must be auto or a whole number."),
        ({"activation": "rleu"}, "a.activation is 'rleu', but it must be tanh, relu, none or off. Did you mean relu?"),
        ({"hidden": 64}, "a.hidden is 64, but it must be a list"),
        ({"hidden": [64, True]}, "a.hidden.1 is true, but it must be a whole number."),
        ({"name": "long"}, "a.name is 'long', but it must be short."),
        ({"name": "odd"}, "a.gamma does not suit that name."),
        ({"gama": 1}, "a.gama is not a setting. Did you mean gamma?"),
        ({"capacity": 1}, "a.capacity is not a setting. Did you mean a.replay.capacity?"),
        ({"replay.start": 1}, "a.replay.start is written with a dot"),
        ({"replay": {"zzz": 1}}, "a.replay.zzz is not a setting. The settings here are: capacity, start."),
        ({"replay": {5: 1}}, "a.replay.5 is not a setting."),
        ({"spare": {"capacity": 1e8}}, "a.spare.capacity is 100000000, but it must be at most 10000000."),
        ({"replay": "start:1"}, "a.replay is 'start:1', but it must be a section of keys, such as {key: value}. Put"),
        ({"policies": {"x": {"start": 101}}}, "a.policies.x.start is beyond the capacity."),
        (5, "a is 5, but it must be a section"),
    ],
)
def test_a_mistake_is_named_in_the_users_terms(data, message):
    with pytest.raises(SettingError) as caught:
        validate(Example, data, at="a")
    assert str(caught.value).startswith(message)


def test_a_misspelt_required_key_is_reported_as_misspelt():
    class Needy(Settings):
        env: str

    with pytest.raises(SettingError, match=r"envv is not a setting\. Did you mean env"):
        validate(Needy, {"envv": "x"})
    with pytest.raises(SettingError, match="env is missing"):
        validate(Needy, None)


def test_located_adds_the_file_and_line(tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 1\nreplay:\n  capacity: 0\n")
    document = Document.read(tmp_path / "a.yaml")
    with pytest.raises(InputError, match=r"a\.yaml:3: replay\.capacity is 0"), located(document):
        validate(Example, document.data)
