"""Training on simulators that call in: the learner gets what the clients did, once each, whatever else they do."""

import json
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from gymnasium import spaces
from support import PROJECT, events, off_policy, small, summary, wait_for
from support.commands import call

import steadyrl as rl
from steadyrl.client import Client, ClientError, EpisodeLost, Unavailable
from steadyrl.serving.settings import describe_space, read_space

pytestmark = pytest.mark.filterwarnings("ignore:Listening on", "ignore:Episodes dropped", "ignore:An env step")
LISTEN = {
    "port": 0,
    "observation_space": {"type": "box", "shape": [2], "low": 0},
    "action_space": {"type": "discrete", "n": 2},
}
PAGE = (PROJECT / "docs" / "serving.md").read_text()


def url_of(trainer):
    return events(trainer.out, "listening")[-1]["url"]


def replayed(trainer):
    """(observation, action, reward, next observation, terminated) of each transition that can be drawn."""
    buffer = trainer._session.run.learners["default"]._feed._buffer
    obs, actions = buffer.obs["obs"], buffer.columns["action/discrete"]
    return sorted(
        (obs[buffer.previous[at]].tolist(), actions[at, 0], buffer.reward[at], obs[at].tolist(), not buffer.goes_on[at])
        for at in buffer.usable.nonzero()[0]
    )


class Players:
    """Several open episodes, in random turns. The observation is [episode, step], and all is sent twice."""

    def __init__(self):
        self.random, self.open, self.started = np.random.default_rng(0), {}, 0
        self.transitions, self.returns = [], []

    def play(self, url, steps):
        with Client(url, timeout=60) as client:
            for episode, *_ in self.open.values():
                episode._client = client
            while len(self.transitions) < steps:
                self._turn(client, self.random.integers(5))

    def _turn(self, client, seat):
        if seat not in self.open:
            self.started += 1
            episode = client.start()
            self.open[seat] = episode, self.started, episode.act([self.started, 0]), 0
            return None
        episode, number, action, earned = self.open.pop(seat)
        obs, reward, fate = [number, episode.step], number + action / 2, self.random.integers(12)
        if fate == 0:
            return episode.__exit__()
        with pytest.raises(ClientError, match="reward is missing"):
            episode.act(obs)
        for wild in ([3e38, 0], reward), (obs, -3e38):
            with pytest.raises(ClientError, match=r"too large to learn from|max_reward"):
                episode.act(*wild)
        self.transitions.append(([number, episode.step - 1], action, reward, obs, fate == 1))
        if fate in (1, 2):
            self.returns.append(earned + reward)
            for _ in range(2):
                episode.end(obs, reward, fate == 1, fate == 2, metrics={"fate": 7}, success=True)
            return None
        self.open[seat] = episode, number, episode.act(obs, reward), earned + reward
        episode.step -= 1
        assert episode.act(obs, reward) == self.open[seat][2]
        return None


def test_replay_holds_each_transition_once_across_repeats_cancels_and_an_interrupt(tmp_path):
    config = off_policy("dqn", None, listen=LISTEN | {"max_episodes": 5}, collect_steps=8, stop={"steps": 120})
    players, trainer = Players(), rl.Trainer(config | {"episode_window": 100, "policy_lag": 1}, out=tmp_path)

    def play_and_interrupt(url):
        try:
            players.play(url, 61)  # so the checkpoint has open episodes, and steps that wait for their iteration
            wait_for(lambda: trainer.steps == 56)
        finally:
            signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(play_and_interrupt, url_of(trainer))
        with pytest.raises(KeyboardInterrupt):
            trainer.run()
        playing.result()
        assert summary(tmp_path).items() >= {"status": "interrupted", "steps": 56, "exact": False}.items()
        trainer = rl.Trainer.resume(tmp_path, {"stop.steps": 1000, "report_every": 120})
        playing = pool.submit(players.play, url_of(trainer), 120)
        row = trainer.train()
        playing.result()
    with trainer:
        assert replayed(trainer) == sorted(players.transitions)
    assert (row["episodes"], row["return_sum"]) == (len(players.returns), sum(players.returns))
    assert (row["custom"], row["success_rate"]) == ({"fate": 7}, 1) and row["policies"]["default"]["updates"]


def test_a_vanished_clients_place_is_taken_without_joining_two_episodes(tmp_path):
    listen = LISTEN | {"max_episodes": 1, "episode_timeout": 1000}
    trainer = rl.Trainer(off_policy("dqn", None, listen=listen, collect_steps=1, report_every=3), out=tmp_path)

    def play():
        with Client(url_of(trainer), timeout=60) as client:
            first = client.start()
            for step in range(3):
                first.act([1, step], step and 1)
            wait_for(lambda: trainer.steps == 2)
            trainer._session.run.source._service._held_seconds -= 1001
            second = client.start()
            with pytest.raises(EpisodeLost):
                first.act([1, 3], 1)
            with pytest.raises(ClientError, match="-1 at 'obs', outside its bounds"):
                second.act([2, -1])
            second.act([2, 0])
            second.end([2, 1], 5, terminated=True)

    with ThreadPoolExecutor(1) as pool, trainer:
        playing = pool.submit(play)
        row = trainer.train()
        playing.result()
        assert [(it[0], it[3]) for it in replayed(trainer)] == [([1, 0], [1, 1]), ([1, 1], [1, 2]), ([2, 0], [2, 1])]
    assert (row["episodes"], row["return_mean"], events(tmp_path, "episodes_dropped")[0]["count"]) == (1, 5, 1)


class Doubles:
    def on_episode_end(self, env, episode):
        return {"doubled": 2 * episode.total_reward}


def test_two_agents_learn_opposite_things_on_policy_with_masks_and_a_token(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYRL_HTTP_TOKEN", token := "a-token-for-this-test-only")
    own = {key: LISTEN[key] for key in ("observation_space", "action_space")}
    agents = {"left": own, "right": own | {"action_space": {"type": "discrete", "n": 3}, "masked": True}}
    config = small(None, listen={"port": 0, "agents": agents}, policy_map={"left": "a", "right": "b"})
    config |= {"algorithm": config["algorithm"] | {"lr": 0.05}, "callbacks": [Doubles]}
    trainer = rl.Trainer(config, out=tmp_path)

    def play(agent, mask, paid):
        with Client(url_of(trainer), timeout=60) as client, suppress(Unavailable):
            while not trainer.done:
                episode = client.start(agent=agent)
                client._timeout = 0.5 if trainer.steps > 128 else 60
                action = episode.act([1, 1], mask=mask)
                assert action < 2
                episode.end([0, 0], action == paid, terminated=True)

    with ThreadPoolExecutor(2) as pool:
        playing = [pool.submit(play, "left", None, 0), pool.submit(play, "right", [1, 1, 0], 1)]
        while not trainer.done:
            row = trainer.train()
        for each in playing:
            each.result()
    assert row["episodes"] == row["steps"] == 256 and row["custom"]["doubled"] == 2 * row["return_mean"]
    assert rl.load_policy(tmp_path, "a").act([1, 1]) == 0 and rl.load_policy(tmp_path, "b").act([1, 1], [1, 1, 0]) == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]


def test_limits_saves_and_live_changes_work_while_nobody_calls(tmp_path):
    config = small(None, listen=LISTEN, checkpoint={"minutes": 0.001})
    limited = config | {"resources": {"time_limit_minutes": 0.002}}
    with pytest.raises(SystemExit), rl.Trainer(limited, out=tmp_path / "limited") as trainer:
        trainer.run()
    assert summary(tmp_path / "limited")["status"] == "interrupted"
    later = {
        "stop.minutes": summary(tmp_path / "limited")["seconds"] / 60 + 0.002,
        "resources.time_limit_minutes": None,
    }
    trainer = rl.Trainer.resume(tmp_path / "limited", later)
    assert not trainer.done and trainer.train()["steps"] == 0
    assert trainer.done and summary(trainer.out)["reason"].startswith("stop.minutes")

    def change_and_interrupt():
        try:
            wait_for(lambda: (tmp_path / "run" / "policy").exists())
            return call("set", tmp_path / "run", "lr=0.5")
        finally:
            signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, rl.Trainer(config, out=tmp_path / "run") as trainer:
        changing = pool.submit(change_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.run()
    assert changing.result().returncode == 0 and events(tmp_path / "run", "set")[0]["changes"] == {"algorithm.lr": 0.5}
    assert "steadyrl-server" not in [it.name for it in threading.enumerate()]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"listen.host": "0.0.0.0"}, "needs a token"),
        ({"listen.action_space": None}, "listen.action_space must be a space"),
        ({"listen.action_space": {"type": "discrete", "n": 2.5}}, "whole numbers"),
        ({"listen.action_space": {"type": "box", "shape": [2], "low": [1, 2, 3]}}, "have the shape"),
        ({"listen.observation_space": {"type": "box", "shpe": [2]}}, "Did you mean shape?"),
        ({"listen.observation_space": {"type": "box"}}, "lacks 'shape'"),
        ({"max_episode_steps": 5}, "would have no effect"),
        ({"self_play": True}, "self_play"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_any_socket_is_made(change, words, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it would have listened"))
    monkeypatch.delenv("STEADYRL_HTTP_TOKEN", raising=False)
    with pytest.raises(rl.InputError, match=re.escape(words)):
        rl.Trainer(rl.Config(small(None, listen=LISTEN), change), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_what_get_spaces_shows_can_be_pasted_into_a_config():
    inner = spaces.Tuple(
        [spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.MultiBinary([2]), spaces.Discrete(2, start=1)]
    )
    boxes = {"image": spaces.Box(0, 255, (2, 2), np.uint8), "mixed": spaces.Box(np.float32([-np.inf, 0]), 1)}
    space = spaces.Dict(boxes | {"inner": inner, "one": spaces.Box(0, np.inf, ())})
    assert read_space("key", json.loads(json.dumps(describe_space(space), allow_nan=False))) == space


def run_the_manual(url, blocks):
    """Each curl command must get the answer shown, but for the action. The Python client must run."""
    for block in blocks:
        for command, shown in re.findall(r"^\$ (.*?[^\\])\n(.*?)$", block, re.MULTILINE | re.DOTALL):
            command = command.replace("curl", "curl --noproxy '*'").replace("http://127.0.0.1:8470", url)
            answer = subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout
            assert answer.replace('"action": 0', '"action": 1') == shown.replace('"action": 0', '"action": 1')
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1].replace("http://127.0.0.1:8470", url), {})


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_manuals_examples_train_and_are_served(tmp_path):
    blocks = re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)
    quick = {"listen.port": 0, "numerics.compile": False}
    for number, text in enumerate(reversed(re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL))):
        (tmp_path / "config.yaml").write_text(text)
        trainer = rl.Trainer(rl.Config(tmp_path / "config.yaml", quick), out=tmp_path / str(number))

    def play():
        try:
            run_the_manual(url_of(trainer), blocks[1:])
        finally:
            trainer._session.run.stop("the manual has run")

    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(play)
        trainer.run()
        playing.result()
    with rl.serve(trainer.out, port=0, compile=False) as server:
        run_the_manual(server.url, blocks)
