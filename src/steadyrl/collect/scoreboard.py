"""What each agent has earned in the episodes under way, and the record of those that have ended."""

import numpy as np

from steadyrl.collect.episode_callbacks import EpisodeCallbacks
from steadyrl.collect.stage import Stage
from steadyrl.core.envs import Agent, numbers_in
from steadyrl.core.experience import Episode


class Scoreboard:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._callbacks = stage, EpisodeCallbacks(stage.spec.callbacks)
        self.returns = np.zeros((len(stage.numbers), len(stage.turns)))  # [env, agent]
        self.took_part = np.zeros(self.returns.shape, bool)
        self.episodes: list[Episode] = []

    def open(self, envs: np.ndarray) -> None:
        """New episodes have begun in these envs."""
        turns = self._stage.turns.values()
        self.returns[envs] = 0
        for index, turn in enumerate(turns):
            self.took_part[envs, index] = turn.due[envs] if len(turns) > 1 else True

    def close(self, env: int, tick: int, players: dict[Agent, str]) -> None:
        stage, number = self._stage, self._stage.numbers[env]
        earned = zip(stage.turns, self.returns[env].tolist(), self.took_part[env])
        returns = {agent: total for agent, total, took_part in earned if took_part or total}
        infos = {agent: stage.turns[agent].info[env] for agent in returns}
        metrics = {agent: numbers_in(found) for agent, info in infos.items() if (found := info.get("metrics"))}
        step, length = tick * stage.spec.num_envs + number, stage.length.item(env)
        episode = Episode(step, number, stage.episode.item(env), length, returns, players, metrics, [])
        if self._callbacks and returns:
            added = numbers_in(self._callbacks(stage.envs.unwrap(env), episode, next(iter(infos.values()))))
            metrics |= {agent: metrics.get(agent, {}) | added for agent in returns}
        self.episodes.append(episode)
