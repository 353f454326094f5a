import ast
import io
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from support import outcome, small, train
from support.envs import Walk

import steadyrl as rl
from steadyrl.core.errors import InputError, RunError
from steadyrl.envs.foreign import serve
from steadyrl.envs.foreign.serve import ProtocolError, frame, read_message

MESSAGE = {"a": [None, True, -3, 0.5, "é"], "b": {"c": np.arange(6, dtype=np.float32).reshape(2, 3)}}

CORRIDOR = """
import numpy as np
from gymnasium import spaces

class New:
    observation_space = spaces.Dict(place=spaces.Box(-99, 99, (2, 2)), time=spaces.Discrete(9))
    action_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (1,))])

    def __init__(self, length, env_index):
        self.length, self.number = length, env_index

    def reset(self, seed=None):
        self.random, self.place, self.time = np.random.RandomState(seed), 0.0, 0
        return self.observe(), {"action_mask": np.array([1, 1, 0])}

    def step(self, action):
        print("stepping")
        assert self.action_space.contains(action) and (self.time or action[0] != 1)
        self.place, self.time = self.place + action[0] + action[1].item() + self.random.randn(), self.time + 1
        info = {"metrics": {"number": self.number}}
        return self.observe(), -abs(self.place), abs(self.place) > 3, self.time == self.length, info

    def observe(self):
        return {"place": np.float32([[self.place, 1], [2, 3]]), "time": self.time}

class Plain(New):
    def reset(self, seed=None):
        return super().reset(seed)[0], {}

    def step(self, action):
        return super().step((min(action[0], 0), action[1]))

class Old(Plain):
    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        return super().reset(self.next_seed)[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, {**info, "TimeLimit.truncated": not terminated}
"""
# A simulator that answers the first request with the bytes that it is given.
RAW = """
import os, socket, struct, sys, time
link = socket.create_connection(("127.0.0.1", int(os.environ["STEADYRL_ADDRESS"].split(":")[1])))
text = lambda value: b"s" + struct.pack("<I", len(value)) + value.encode()
body = b"m\\1\\0\\0\\0" + text("token") + text(os.environ["STEADYRL_TOKEN"])
link.sendall(b"SR\\1\\0" + struct.pack("<I", len(body)) + body)
link.recv(65536)
print("the last words")
link.sendall(bytes.fromhex(sys.argv[1]))
"""


def read(data):
    return read_message(io.BytesIO(data).read)


def test_the_bytes_are_those_that_the_manual_gives():
    body = b"m\1\0\0\0" + b"s\1\0\0\0x" + b"aB\2" + struct.pack("<II", 2, 2) + b"\1\2\3\4"
    assert frame({"x": np.asfortranarray(np.uint8([[1, 2], [3, 4]]))}) == b"SR\1\0\x1a\0\0\0" + body
    back = read(frame(MESSAGE))
    assert back["a"] == MESSAGE["a"] and back["b"]["c"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_damaged_message_is_read_or_refused_and_nothing_else():
    random, whole, refused = np.random.default_rng(0), frame(MESSAGE), 0
    for _ in range(20_000):
        data = bytearray(whole)
        for place in random.integers(len(data), size=random.integers(1, 4)):
            data[place] = random.choice([0, 255, random.integers(256), *b"almsq"])
        try:
            read(bytes(data))
        except ProtocolError:
            refused += 1
    assert 10_000 < refused < 20_000
    for length in range(1, len(whole)):
        with pytest.raises(ProtocolError):
            read(whole[:length])
    nested = b"l\1\0\0\0" * 5000
    with pytest.raises(ProtocolError, match="nested"):
        read(b"SR\1\0" + struct.pack("<I", len(nested)) + nested)


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (b"Hello, world", "is no header.*the last words"),
        (b"SR\2\0\0\0\0\0", "version 2, but this side speaks version 1"),
        (b"SR\1\0\xff\xff\xff\xff", "claims 4,294,967,295 bytes"),
        (frame(MESSAGE)[:-5], "cut off"),
        (frame({"action_space": 1}), "has no 'observation_space'"),
        (b"", "closed its connection.*the last words"),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
def test_a_bad_reply_is_a_clear_error(tmp_path, reply, told):
    with pytest.raises(RunError, match=f"(?s){told}"):
        rl.Trainer({"env": {"command": [sys.executable, "-S", "-c", RAW, reply.hex()]}}, out=tmp_path / "run")


def test_a_program_that_never_answers_meets_the_start_up_timeout(tmp_path):
    with pytest.raises(RunError, match=r"not ready within env\.startup_timeout"):
        rl.Trainer({"env": {"command": ["sleep", 600], "startup_timeout": 0.01}}, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("env", "told"),
    [
        ({"command": ["python sim.py; ls"]}, "no shell is used"),
        ({"command": []}, "is empty"),
        ({"command": ["ls"], "start_up_timeout": 3}, "Did you mean startup_timeout"),
        ({"program": "ls"}, "either julia"),
        ("absent.jl", "there is no"),
    ],
)
def test_a_mistaken_env_setting_is_explained(tmp_path, env, told):
    with pytest.raises(InputError, match=told):
        rl.Trainer({"env": env}, out=tmp_path / "run")


def run(folder, name, env, **settings):
    (folder / "corridor.py").write_text(CORRIDOR)
    train(small(env, env_config={"length": 6}, spaces={"action_mask": "optional"}, **settings), folder / name)
    return folder / name


def served(folder, name):
    return {"command": [sys.executable, "steadyrl:serve.py", f"corridor.py:{name}"], "folder": str(folder)}


def test_a_served_env_trains_and_resumes_like_the_same_env_in_process(tmp_path):
    halted = run(tmp_path, "served", served(tmp_path, "New"), stop={"steps": 128})
    rl.Trainer.resume(halted, {"stop.steps": 256}).run()
    assert outcome(halted) == outcome(run(tmp_path, "direct", f"{tmp_path}/corridor.py:New"))


def test_an_env_of_the_old_gym_api_trains_like_its_modern_twin(tmp_path):
    modern = outcome(run(tmp_path, "modern", f"{tmp_path}/corridor.py:Plain"))
    assert outcome(run(tmp_path, "old", f"{tmp_path}/corridor.py:Old")) == modern
    assert outcome(run(tmp_path, "served", served(tmp_path, "Old"))) == modern


def test_the_python_side_is_written_for_python_3_7_and_stands_alone():
    tree = ast.parse(Path(serve.__file__).read_text(), feature_version=(3, 7))
    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"numpy"}


def test_an_old_env_with_no_seed_method_still_repeats(tmp_path):
    class Old(Walk):
        def reset(self):
            return super().reset()[0]

        def step(self, action):
            observation, reward, terminated, _, info = super().step(action)
            return observation, reward, terminated, info

    for env in (Old, Walk):
        train(small(env), tmp_path / env.__name__)
    assert outcome(tmp_path / "Old") == outcome(tmp_path / "Walk")
