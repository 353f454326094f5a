"""An env gets the same arguments, type for type, whenever it is made."""

import datetime
import enum
import math
from collections import OrderedDict, defaultdict
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml
from gymnasium import spaces
from support import events, small, train
from support.envs import Walk

import steadyrl as rl

VALUES = {
    "tuples": [(4, 0), ((1,), ()), {"inner": (1, [2, (3,)])}],
    "sets": [{1, 2}, frozenset({(0, 1)})],
    "keys": [{1: "a", "1": "b", None: 2.0, 0.5: True}, {(0, 1): "wall"}, OrderedDict(b=1, a=2)],
    "text": ["no", "1e3", "None", b"\0\xff", Path("maps/a.txt")],
    "numbers": [1.0, float("nan"), 2j, Decimal("0.10"), range(1, 9, 2), datetime.date(2020, 2, 29)],
    "numpy": [np.float32(0.1), np.int8(3), np.bool_(True), np.eye(2, dtype=np.float16), np.dtype("u1"), np.float32],
    "named": [HTTPStatus.OK, urlsplit("a://b"), math.sqrt],
    "space": spaces.Dict(
        [
            ("z", spaces.Box(-np.inf, np.float32([1, 2]))),
            ("a", spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])),
            ("image", spaces.Box(0, 255, (84, 84, 3), np.uint8)),
        ]
    ),
}


def spelt(value):
    if isinstance(value, dict | spaces.Dict):
        return type(value), [(spelt(key), spelt(it)) for key, it in value.items()]
    return type(value), [spelt(it) for it in value] if isinstance(value, list | tuple) else repr(value)


def recording(seen):
    def make(**arguments):
        seen.append(spelt(arguments))
        return Walk()

    return make


def test_values_keep_their_types_in_training_evaluating_and_resuming(tmp_path):
    make = recording(seen := [])
    config = small(make, env_config=VALUES, num_envs=1, stop={"steps": 64}, evaluation={"every": 64, "episodes": 1})
    train(config, tmp_path / "run")
    rl.evaluate(tmp_path / "run", {"env": make})
    assert rl.Trainer.resume(tmp_path / "run", {"stop.steps": 128}, env=make).run()["exact"]
    assert train(config | {"stop": {"steps": 192}}, tmp_path / "run", resume=True)["exact"]
    rl.Trainer(rl.Config(tmp_path / "run/config.yaml", env=make), out=tmp_path / "again").close()
    assert len(seen) >= 9
    assert all(it == spelt(VALUES) for it in seen)
    assert not events(tmp_path / "run", "config_changed")
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["env_config"]["tuples"][0] == {"$tuple": [4, 0]}


def test_held_out_values_and_those_of_wrappers_keep_their_types(tmp_path):
    make, wrapped = recording(seen := []), []

    def wrapper(env, cells):
        wrapped.append(cells)
        return env

    held_out = {"walls": {(0, 1): 2}}
    config = small(
        make, stop={"steps": 64}, evaluation={"env_config": held_out}, wrappers=[(wrapper, {"cells": {(1,)}})]
    )
    train(config, tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["wrappers"][0][1] == {
        "cells": {"$set": [{"$tuple": [1]}]}
    }
    rl.evaluate(tmp_path, {"env": make, "wrappers": []}, episodes=1)
    assert (seen[-1], wrapped[0]) == (spelt(held_out), {(1,)})


@pytest.mark.parametrize(
    "value", [[[object()]], (1, object()), defaultdict(int), enum.Enum("Local", "a").a, np.zeros(20_000)], ids=type
)
def test_what_cannot_be_stored_reaches_the_env_and_is_asked_for_again(value, tmp_path):
    make = recording(seen := [])
    rl.Trainer(small(make, env_config={"thing": value}, num_envs=1), out=tmp_path).close()
    assert seen[0][1][0][1][0] is type(value)
    with pytest.raises(rl.InputError, match=r"env_config\.thing was a Python object"):
        rl.evaluate(tmp_path, {"env": make})


def test_a_value_that_is_set_mid_run_keeps_its_type_across_a_resume(tmp_path):
    seen = []

    class Movable(Walk):
        def __init__(self, goal):
            super().__init__(length=5)

        def reconfigure(self, goal):
            seen.append(goal)

    with rl.Trainer(small(Movable, env_config={"goal": (0, 0)}, policy_lag=1), out=tmp_path) as trainer:
        with pytest.raises(rl.InputError, match="must be numbers, text"):
            trainer.set({"env_config.goal": math.sqrt})
        trainer.set({"env_config.goal": {1: (2, 3)}})
        trainer.train()
    seen.clear()
    assert rl.Trainer.resume(tmp_path, env=Movable).run()["exact"]
    assert seen and all(it == {1: (2, 3)} for it in seen)


def test_a_form_with_the_wrong_parts_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.yaml").write_text("env: CartPole-v1\nenv_config:\n  goal: {$tuple: 3}\n")
    with pytest.raises(rl.InputError, match=r"a\.yaml:3: env_config\.goal is not valid: \$tuple"):
        rl.Config(tmp_path / "a.yaml")
