import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from support import events, outcome, rows, small, summary, train
from support.envs import Walk

import steadyrl as rl
from steadyrl.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
MODES = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)


class Clocks(VectorEnv):
    """Env n shows its time, pays 1 a step, and ends after 2 + n steps: by truncation, or else for good."""

    single_observation_space = gym.spaces.Box(0, 9, (1,), np.float32)
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, mode, truncates=True, in_torch=False, blind=False):
        self.num_envs, self.metadata, self.mode = 4, {"autoreset_mode": mode}, mode
        self.truncates, self.kind, self.blind = truncates, torch.tensor if in_torch else np.array, blind
        self.time, self.over = np.zeros(4, np.float32), np.zeros(4, bool)

    def reset(self, *, seed=None, options=None):
        assert options is None or self.mode is AutoresetMode.DISABLED
        which = options["reset_mask"].tolist() if options else slice(None)
        self.time[which], self.over[which] = 0, False
        return self.observe(), {}

    def step(self, actions):
        assert type(actions) is type(self.observe()) and actions.shape == (4,)
        assert self.mode is AutoresetMode.NEXT_STEP or not self.over.any()
        rewards, self.time = 1.0 - self.over, (self.time + 1) * ~self.over
        ended = self.time == 2 + np.arange(4)
        info = {"metrics": {"time": self.kind(self.time)}}
        if self.mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = self.observe()
            self.time[ended] = 0
        else:
            self.over = ended.copy()
        flags = ended & (not self.truncates), ended & self.truncates
        return self.observe(), self.kind(rewards), *map(self.kind, flags), info

    def observe(self):
        return self.kind(self.time[:, None] * (not self.blind))


def clocks(mode, **arguments):
    return lambda: Clocks(mode, **arguments)


@MODES
@pytest.mark.parametrize("in_torch", [False, True])
def test_no_transition_crosses_a_reset_and_a_truncation_keeps_its_last_observation(tmp_path, mode, in_torch):
    with rl.Trainer(small(clocks(mode, in_torch=in_torch)), out=tmp_path / "run") as trainer:
        run, collections = trainer._session.run, []
        for _ in range(3):
            run.source.submit(run._next_request())
            collections.append(run.source.take())
    for collection in collections:
        rollout = collection.rollouts["default"]
        time, acted = rollout.obs["obs"][:, 0], rollout.acted.nonzero()[0]
        assert (time[acted + 1] == time[acted] + 1).all() and (rollout.reward[acted] == 1).all()
        assert (rollout.end == 2 * (time == 2 + rollout.slot)).all()
        assert len(acted) == 64 or (mode is AutoresetMode.NEXT_STEP and len(acted) > 40)
        for episode in collection.episodes:
            assert episode.length == episode.returns["agent"] == episode.metrics["agent"]["time"] == 2 + episode.env


@MODES
@pytest.mark.parametrize(("truncates", "least", "most"), [(True, 1.95, 2.05), (False, 1.3, 1.65)])
def test_values_bootstrap_at_a_truncation_and_not_at_a_termination(tmp_path, mode, truncates, least, most):
    algorithm = {"gamma": 0.5, "lr": 0.01, "normalize_returns": False}
    config = small(clocks(mode, truncates=truncates, blind=True), algorithm=algorithm, stop={"steps": 1920})
    train(config, tmp_path / "run")
    assert least < rl.load_policy(tmp_path / "run").value(np.float32([0])) < most


@MODES
def test_a_vector_of_plain_envs_trains_exactly_like_them(tmp_path, mode):
    settings = {"max_episode_steps": 9, "evaluation": {"every": 128, "episodes": 6}}
    train(small(lambda: Walk(length=7), **settings), tmp_path / "plain")
    vector = small(lambda: SyncVectorEnv([lambda: Walk(length=7)] * 4, autoreset_mode=mode), **settings)
    train(vector | {"num_envs": None}, tmp_path / "vector")
    assert outcome(tmp_path / "vector") == outcome(tmp_path / "plain")


def test_a_native_vector_says_what_holds_repeats_on_a_worker_and_resumes_inexactly(tmp_path):
    config = small("gymnasium:make_vec", env_config={"id": "CartPole-v1", "num_envs": 32}, num_envs=None)
    config |= {"collect_steps": None, "stop": {"steps": 1}, "evaluation": {"every": 1, "episodes": 3}}
    for name, workers in (("inline", 0), ("workers", 2)):
        train(config | {"algorithm": {"epochs": 1}}, tmp_path / name, workers=workers)
    run = tmp_path / "inline"
    assert outcome(run) == outcome(tmp_path / "workers") and rows(run)[-1]["evaluation"]["episodes"] == 3
    assert "vector of 32" in events(run, "vector_env")[0]["message"]
    rl.Trainer.resume(run, {"stop.steps": summary(run)["steps"] + 1}).run()
    assert not summary(run)["exact"] and len(events(run, "episode_cut")) == 1


def test_a_vector_that_raises_is_rebuilt(tmp_path):
    steps = []

    class Failing(Clocks):
        def step(self, actions):
            steps.append(actions)
            assert len(steps) != 20, "out of memory"
            return super().step(actions)

    ending = train(small(lambda: Failing(AutoresetMode.NEXT_STEP)), tmp_path / "run")
    assert (ending["steps"], ending["exact"]) == (256, False)
    assert "out of memory" in events(tmp_path / "run", "restart")[0]["message"]


@pytest.mark.parametrize(
    ("setting", "told"),
    [({"num_envs": 8}, "vector of 4"), ({"collect_steps": 66}, "multiple of 4"), ({"max_episode_steps": 2}, "alone")],
)
def test_what_a_vector_cannot_do_is_refused(tmp_path, setting, told):
    with pytest.raises(InputError, match=told):
        rl.Trainer(small(clocks(AutoresetMode.NEXT_STEP), **setting), out=tmp_path / "run")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_policy_acts_on_the_device_of_the_env(tmp_path):
    devices = set()

    class Noting(torch.nn.Identity):
        def forward(self, obs):
            devices.add(obs.device.type)
            return obs

    def make():
        env = Clocks(AutoresetMode.SAME_STEP, in_torch=True)
        env.kind = lambda values: torch.tensor(values, device="cuda")
        return env

    rl.Trainer(small(make, model={"encoder": Noting}, numerics={"device": "cpu"}), out=tmp_path).run()
    assert "cuda" in devices
