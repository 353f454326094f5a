"""onnxruntime and `act_batch` against `policy.act`, on observations from real episodes."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from support import same_bits, small, train
from support.envs import AnySpaces, Catch

import steadyrl as rl

EVERY_OBSERVATION = spaces.Dict(
    place=spaces.Box(990, 1010, (2, 2), np.float64),
    image=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary([2, 3])]),
    dials=spaces.MultiDiscrete([2, 4]),
)
UNEVEN = spaces.Box(np.array([0.0, -3.0]), np.array([5.0, -1.0]), dtype=np.float64)
EVERY_ACTION = spaces.Tuple(
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.MultiBinary(2),
        spaces.Dict(push=UNEVEN),
    ]
)


class Masked(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        mask = spaces.MultiBinary(int(env.action_space.n))
        self.observation_space = spaces.Dict(observation=env.observation_space, action_mask=mask)

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return self.with_mask(obs), info

    def step(self, action):
        obs, *rest = self.env.step(action)
        return self.with_mask(obs), *rest

    def with_mask(self, obs):
        mask = np.ones(self.action_space.n, np.int8)
        mask[self.np_random.integers(len(mask))] = 0
        return {"observation": obs, "action_mask": mask}


def off_policy(name, **settings):
    algorithm = {"name": name, "batch_size": 16, "learning_starts": 64, "updates_per_step": 0.05}
    return {"algorithm": algorithm | {"replay": {"capacity": 1000}}, "observations": {"normalize": True}, **settings}


STACKED = {"normalize": True, "frame_stack": 3}
CASES = {
    "ppo, every space": (lambda: AnySpaces(EVERY_OBSERVATION, EVERY_ACTION), {"observations": {"normalize": True}}),
    "ppo, lstm and mask": (lambda: Masked(gym.make("Acrobot-v1", max_episode_steps=50)), {"model": {"memory": "lstm"}}),
    "sac, log scale": (lambda: gym.make("Pendulum-v1"), off_policy("sac", actions={"scale": "log"})),
    "sac, discrete": (lambda: gym.make("CartPole-v1"), off_policy("sac")),
    "dqn, stacked images and mask": (lambda: Masked(Catch()), off_policy("dqn", observations=STACKED)),
    "rainbow, a tuple": (lambda: gym.make("Blackjack-v1"), off_policy("rainbow")),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """A trained policy, and 1,000 turns of it: whether the episode starts there, the observation, the action."""
    make, settings = CASES[request.param]
    config, out = small(make, **settings), tmp_path_factory.mktemp("run")
    train(config | ({"algorithm": settings["algorithm"]} if "algorithm" in settings else {}), out)
    policy, env, turns, over = rl.load_policy(out), make(), [], True
    while len(turns) < 1000:
        if over:
            obs, _ = env.reset(seed=len(turns))
            policy.reset()
        turns.append((over, obs, action := policy.act(obs)))
        obs, _, terminated, truncated, _ = env.step(action)
        over = terminated or truncated
    return policy, turns


def by_name(name, value):
    if not isinstance(value, dict | tuple):
        return {name.removeprefix("obs/") if name == "obs/action_mask" else name: np.asarray(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, inner in items for path, leaf in by_name(f"{name}/{key}", inner).items()}


def stacked(values):
    if isinstance(values[0], dict):
        return {key: stacked([it[key] for it in values]) for key in values[0]}
    return tuple(map(stacked, zip(*values))) if isinstance(values[0], tuple) else np.stack(values)


def assert_same_actions(found, wanted):
    for name, value in by_name("action", wanted).items():
        assert found[name].shape == value.shape
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-5)


def test_onnxruntime_acts_as_the_policy_does_alone_and_in_a_batch(case, tmp_path):
    policy, turns = case
    policy.export_onnx(tmp_path / "policy.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx", options)
    types = {it.name: it.type[7:-1].replace("float", "float32") for it in session.get_inputs()}
    blank = {it.name: np.zeros((1, *it.shape[1:])) for it in session.get_inputs() if it.name.startswith("memory/")}

    def run(inputs):
        outputs = session.run(None, {name: value.astype(types[name]) for name, value in inputs.items()})
        return dict(zip((it.name for it in session.get_outputs()), outputs))

    given, memory = [], blank
    for is_first, obs, action in turns:
        given.append(by_name("obs", stacked([obs])) | (blank if is_first else memory))
        outputs = run(given[-1])
        assert_same_actions(outputs, stacked([action]))
        memory = {name: outputs[f"next_{name}"] for name in blank}
    together = run({name: np.concatenate([it[name] for it in given]) for name in given[0]})
    assert_same_actions(together, stacked([action for _, _, action in turns]))


def test_act_batch_acts_as_act_does_with_memory_passed_along(case):
    policy, turns = case
    starts = [index for index, turn in enumerate(turns) if turn[0]]
    streams, memory = [turns[start : start + 60] for start in starts[:3]], None
    for now in zip(*streams):
        for rows in (memory or {}).values():
            rows[[is_first for is_first, _, _ in now]] = 0
        actions, memory = policy.act_batch(stacked([obs for _, obs, _ in now]), memory=memory)
        assert_same_actions(by_name("action", actions), stacked([action for _, _, action in now]))


@pytest.fixture(scope="module")
def pole(tmp_path_factory):
    with rl.Trainer(small("CartPole-v1"), out=tmp_path_factory.mktemp("pole")) as trainer:
        trainer.run()
    return trainer


def test_a_state_dict_holds_the_trained_tensors_and_their_normaliser(pole, tmp_path):
    policy = rl.load_policy(pole.out)
    policy.export_state_dict(tmp_path / "a.pt")
    policy.export_state_dict(tmp_path / "a.safetensors")
    saved = torch.load(tmp_path / "a.pt", weights_only=True)
    assert same_bits(saved, safetensors.torch.load_file(tmp_path / "a.safetensors"))
    assert same_bits({name: saved[name] for name in pole.weights()}, pole.weights())
    assert any(name.startswith("normalizers.observations") and it.abs().sum() > 0 for name, it in saved.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obs": np.zeros(4)}, r"its shape is \(4,\), not \(rows, 4\)"),
        ({"obs": np.zeros((2, 4)), "mask": [[1, 0], [0, 0]]}, "allows no action"),
        ({"obs": np.zeros((2, 4)), "mask": np.ones((3, 2))}, "2 or 3 rows"),
        ({"obs": np.zeros((2, 4)), "memory": {"recurrent": np.zeros((2, 8))}}, "what act_batch last returned"),
    ],
)
def test_a_batch_that_does_not_fit_is_explained(pole, arguments, message):
    with pytest.raises(rl.InputError, match=message):
        rl.load_policy(pole.out).act_batch(**arguments)
