"""Each kind of observation reaches a network as its author meant it, or the run is refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from support import off_policy, outcome, small, train
from torch import nn

import steadyrl as rl
from steadyrl.driver.dry_run import describe

received = []


class Shows(gym.Env):
    """Shows the given observations in turn."""

    action_space = Discrete(2)

    def __init__(self, space, *observations):
        self.observation_space, self.observations = space, observations

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observations[0], {}

    def step(self, action):
        self.time += 1
        return self.observations[self.time % len(self.observations)], float(action), self.time == 8, False, {}


class Records(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        received.append(obs)
        rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        return self.bias.expand(rows, 2)


def config_for(space, *observations, **settings):
    return small(lambda: Shows(space, *observations), stop={"steps": 64}, **settings)


def seen_by_a_module(folder, space, observation, **settings):
    train(config_for(space, observation, model={"encoder": Records}, **settings), folder)
    rl.load_policy(folder, code={"model.encoder": Records}).act(observation)
    seen = received[-1]
    return {key: it[0].numpy() for key, it in seen.items()} if isinstance(seen, dict) else seen[0].numpy()


def specs_of(folder, space, observation, **settings):
    with rl.Trainer(config_for(space, observation, **settings), out=folder) as trainer:
        return trainer.config.to_dict()["observations"]["specs"]


def draw(shape, high, dtype):
    return np.random.default_rng(0).integers(0, high + 1, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((8, 8, 111), (2, 0, 1)),
        ((111, 8, 8), (0, 1, 2)),
        ((19, 19, 17), (2, 0, 1)),
        ((10, 9, 2), (2, 0, 1)),
        ((4, 9, 30), (0, 1, 2)),
        ((6, 15, 20), (0, 1, 2)),
    ],
)
def test_a_boards_planes_become_its_channels(tmp_path, shape, to_channels_first):
    board = draw(shape, 1, bool)
    np.testing.assert_array_equal(
        seen_by_a_module(tmp_path, Box(0, 1, shape, bool), board), board.transpose(to_channels_first)
    )


@pytest.mark.parametrize("shape", [(10, 9, 14), (8, 8, 8), (8, 16, 111)])
def test_an_unclear_channel_axis_is_refused_until_it_is_named(tmp_path, shape):
    space, board = Box(0, 1, shape, np.int8), draw(shape, 1, np.int8)
    with pytest.raises(rl.InputError, match=r"observations\.specs\.obs\.channel_axis is needed"):
        train(config_for(space, board), tmp_path)
    seen = seen_by_a_module(tmp_path, space, board, observations={"specs": {"obs": {"channel_axis": "last"}}})
    np.testing.assert_array_equal(seen, board.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("space", "brightest", "divisor"),
    [
        (Box(0, 255, (9, 8, 3), np.uint8), 255, 255),
        (Box(0, 255, (9, 8, 3), np.float32), 255, 255),
        (Box(0, 255, (9, 8, 3), np.int32), 255, 255),
        (Box(0, 65_535, (9, 8, 1), np.uint16), 4000, 65_535),
        (Box(0, 1, (9, 8, 3), np.float32), 1, 1),
        (Box(0, 255, (9, 8, 3), np.float32), 1, 255),  # a picture that fades in
        (Box(-np.inf, np.inf, (9, 8, 3), np.float32), 255, 255),
        (Box(0, 255, (9, 8, 3), np.uint8), 10, 1),  # category codes
        (Box(0, 10, (9, 8, 3), np.uint8), 10, 1),
        (Box(0, 5976, (9, 8, 3), np.int16), 5976, 1),
    ],
)
def test_pixels_are_scaled_and_codes_are_not(tmp_path, space, brightest, divisor):
    picture = draw(space.shape, brightest, space.dtype)
    np.testing.assert_allclose(
        seen_by_a_module(tmp_path, space, picture), picture.transpose(2, 0, 1) / divisor, rtol=1e-6
    )


def test_pixels_that_a_wrapper_has_rescaled_are_not_scaled_again(tmp_path):
    picture = draw((9, 8, 3), 255, np.float32) / 255
    np.testing.assert_array_equal(
        seen_by_a_module(tmp_path, Box(0, 255, (9, 8, 3)), picture), picture.transpose(2, 0, 1)
    )


def test_codes_outside_the_declared_range_are_still_told_apart(tmp_path):
    train(config_for(Box(0, 3, (2, 2), np.int8), np.int8([[0, 1], [2, 3]])), tmp_path)
    policy = rl.load_policy(tmp_path)
    assert len({policy.value([[0, 1], [2, code]]) for code in (-1, 3, 4, 5)}) == 4


def test_frames_that_the_env_has_stacked_become_channels(tmp_path):
    frames = draw((4, 9, 8, 3), 255, np.uint8)
    seen = seen_by_a_module(tmp_path, Box(0, 255, frames.shape, np.uint8), frames)
    np.testing.assert_allclose(seen, np.concatenate([it.transpose(2, 0, 1) for it in frames]) / 255, rtol=1e-6)


def test_a_large_dim_picture_is_refused_until_its_kind_is_named(tmp_path):
    space, dim = Box(0, 255, (40, 40, 1), np.uint8), draw((40, 40, 1), 9, np.uint8)
    with pytest.raises(rl.InputError, match=r"observations\.specs\.obs\.kind is needed"):
        train(config_for(space, dim), tmp_path)
    seen = seen_by_a_module(tmp_path, space, dim, observations={"specs": {"obs": {"kind": "image"}}})
    np.testing.assert_allclose(seen[0], dim[..., 0] / 255, rtol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_built_in_network_reads_codes_one_hot_and_loses_no_other_value(tmp_path, compiled):
    space, grids = Box(0, 255, (2, 2), np.uint8), [np.uint8([[0, 3], [10, it]]) for it in (1, 200)]
    config = config_for(space, *grids, model={"hidden": []}, numerics={"compile": compiled})
    with rl.Trainer(config, out=tmp_path) as trainer:
        trainer.run()
    weights = trainer.weights()
    policy = rl.load_policy(tmp_path)
    for grid in grids:
        features = np.where(grid[..., None] < 16, np.eye(17)[grid.clip(max=16)], np.eye(17)[16] * grid[..., None] / 255)
        value = weights["model.value_head.weight"].numpy() @ features.transpose(0, 2, 1).ravel()
        scale = policy.state_dict()["normalizers.returns.deviation"].item()
        assert policy.value(grid) == pytest.approx(
            (value + weights["model.value_head.bias"].numpy()).item() * scale, 1e-4
        )


TOKENS = Dict(
    tokens=Box(0, 99, (3,), np.int64),
    padding=Box(0, 1, (3,), bool),
    present=Box(0, 1, (3,), np.float32),
    bits=MultiBinary(2),
    speed=Box(-100, 100, (1,)),
)
SENTENCE = {
    "tokens": np.array([7, 99, 0]),
    "padding": np.array([False, False, True]),
    "present": np.float32([1, 1, 0]),
    "bits": np.int8([1, 0]),
    "speed": np.float32([50]),
}


def test_only_the_readings_are_normalised_beside_tokens_and_masks(tmp_path):
    seen = seen_by_a_module(tmp_path, TOKENS, SENTENCE, observations={"normalize": True})
    assert seen.pop("speed") == 0
    for key, value in seen.items():
        np.testing.assert_array_equal(value, SENTENCE[key].astype(np.float32), strict=True)


class Embeds(nn.Module):
    def __init__(self, inverts):
        super().__init__()
        self.embedding, self.inverts = nn.Embedding(100, 4), inverts

    def forward(self, obs):
        real = ~obs["padding"] if self.inverts else 1 - obs["padding"]
        return (self.embedding(obs["tokens"]) * real[..., None]).sum(1)


@pytest.mark.parametrize(("inverts", "padding"), [(False, "float32"), (True, "bool")])
def test_a_module_that_needs_whole_numbers_gets_them(tmp_path, inverts, padding):
    specs = specs_of(tmp_path, TOKENS, SENTENCE, model={"encoder": Embeds, "config": {"inverts": inverts}})
    assert (specs["tokens"]["dtype"], specs["padding"]["dtype"]) == ("int64", padding)


def test_whole_numbers_are_normalised_when_that_is_all_that_the_user_can_have_meant(tmp_path):
    seen = seen_by_a_module(tmp_path, Box(0, 999, (1,), np.int64), np.array([500]), observations={"normalize": True})
    assert seen == 0


@pytest.mark.parametrize(
    ("dtype", "start", "change"), [(np.float64, 1.7e9, 1.0), (np.float64, 47.3769, 1e-6), (np.int64, 10**12, 1)]
)
def test_normalising_keeps_the_last_digits(tmp_path, dtype, start, change):
    times = [np.array([start + it * change], dtype) for it in (0, 1)]
    settings = {"observations": {"normalize": True}, "model": {"encoder": Records}}
    train(config_for(Box(0, 2 * start, (1,), dtype), *times, **settings), tmp_path)
    policy, seen = rl.load_policy(tmp_path, code={"model.encoder": Records}), []
    for time in times:
        policy.act(time)
        seen.append(received[-1].item())
    half = change / 2 / np.sqrt(change**2 / 4 + 1e-8)
    assert seen == pytest.approx([-half, half], rel=1e-3)


def test_a_timestamp_is_normalised_or_refused_where_the_default_would_round_it(tmp_path):
    space, now = Box(0, np.inf, (1,), np.float64), np.array([1.7e9 + 3])
    with rl.Trainer(off_policy("sac", lambda: Shows(space, now)), out=tmp_path / "sac") as trainer:
        spec = trainer.config.observations.specs["obs"]
    assert (spec.normalize, spec.dtype) == (True, "float64")
    with pytest.raises(rl.InputError, match=r"observations\.specs\.obs\.offset is needed"):
        train(config_for(space, now, observations={"normalize": False}), tmp_path / "raw")
    observations = {"normalize": False, "specs": {"obs": {"offset": 1.7e9, "scale": 0.5}}}
    assert seen_by_a_module(tmp_path / "offset", space, now, observations=observations) == 1.5


def test_each_key_has_its_own_frames_and_readers(tmp_path):
    space = Dict(a=Box(0, 9, (1,)), b=Box(0, 9, (1,)), c=Discrete(2), secret=Box(0, 9, (1,)))
    specs = {"b": {"frame_stack": 2}, "c": {"frame_stack": 1}, "secret": {"read_by": ["critic"]}}
    observations = {"normalize": False, "frame_stack": 3, "specs": specs}
    shown = [{"a": [it], "b": [it], "c": it % 2, "secret": [it]} for it in (5, 6, 7)]
    config = config_for(space, *shown, model={"encoder": Records}, observations=observations)
    assert "# Observation secret float32[1]: vector, 3 frames, read by the critic only" in describe(rl.Config(config))
    train(config, tmp_path)
    policy = rl.load_policy(tmp_path, code={"model.encoder": Records})
    for observation in shown:
        policy.act({key: it for key, it in observation.items() if key != "secret"})
    assert {key: it.flatten().tolist() for key, it in received[-1].items()} == {
        "a": [5, 6, 7],
        "b": [6, 7],
        "c": [0, 1],
    }


@pytest.mark.parametrize(
    ("specs", "settings", "message"),
    [
        ({"sped": {"scale": 2}}, {}, "Did you mean speed"),
        ({"bits": {"normalize": True}}, {}, "is for a vector or an image"),
        ({"speed": {"channel_axis": "last"}}, {}, "no image, grid or board"),
        ({"speed": {"frame_stack": 2}}, {}, "Raise observations.frame_stack"),
        ({"speed": {"offset": [1, 2]}}, {}, "has 2 numbers"),
        ({"tokens": {"dtype": "int64"}}, {}, "must be float32"),
        ({"speed": {"read_by": ["critic"]}}, {"shared": True}, "cannot be honoured"),
        ({"speed": {"read_by": ["actor"]}}, {"actor_keys": ["bits"]}, "leaves speed out"),
    ],
)
def test_a_spec_that_cannot_hold_is_refused(tmp_path, specs, settings, message):
    with pytest.raises(rl.InputError, match=message):
        train(config_for(TOKENS, SENTENCE, observations={"specs": specs}, model=settings), tmp_path)


@pytest.mark.parametrize(
    ("space", "fine", "wrong"),
    [
        (Box(0, 255, (1,), np.uint8), [1], [300]),
        (Box(0, 255, (1,), np.uint8), [1.0], [0.7]),
        (Box(-9, 9, (1,), np.int64), [1], [np.nan]),
        (MultiBinary(1), [1], [0.5]),
        (Discrete(3), 1, 3),
    ],
)
def test_a_value_that_would_become_another_stops_the_run(tmp_path, space, fine, wrong):
    train(config_for(space, fine), tmp_path / "fine")
    with pytest.raises(rl.InputError, match="does not fit its space"):
        rl.load_policy(tmp_path / "fine").act(wrong)
    with pytest.raises(rl.InputError, match="does not fit"):
        rl.load_policy(tmp_path / "fine").act_batch([wrong])
    with pytest.raises(rl.InputError, match="does not fit its space"):
        train(config_for(space, fine, wrong), tmp_path / "wrong")


def test_a_new_run_reads_observations_as_the_run_whose_weights_it_starts_from(tmp_path):
    space, picture = Box(0, 255, (8, 8, 1), np.uint8), draw((8, 8, 1), 9, np.uint8)
    model = {"encoder": Records}
    train(config_for(space, picture, model=model, observations={"specs": {"obs": {"scale": 0.25}}}), tmp_path / "first")
    seen = seen_by_a_module(tmp_path / "second", space, picture, initial_weights=tmp_path / "first")
    np.testing.assert_array_equal(seen[0], picture[..., 0] / 4)


def test_minigrid_is_read_as_categories_at_any_worker_count(tmp_path):
    pytest.importorskip("minigrid")
    config = small("minigrid:MiniGrid-Empty-5x5-v0", wrappers=["minigrid.wrappers:ImgObsWrapper"], stop={"steps": 128})
    assert "# Observation obs uint8[7, 7, 3]: 16 categories, one-hot" in describe(rl.Config(config))
    for workers in (0, 2):
        train(config, tmp_path / str(workers), workers=workers)
    assert outcome(tmp_path / "0") == outcome(tmp_path / "2")
