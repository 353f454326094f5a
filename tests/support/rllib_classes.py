"""Modules and callbacks as users of RLlib write them, and envs for them."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchMultiDistribution
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn


class Sampled(gymnasium.Env):
    """Episodes of 5 steps, whose observations are drawn from the space. Step n pays n."""

    def __init__(self, config):
        self.observation_space, self.action_space = SPACES[config["spaces"]]()

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        return self._observe(), float(self.time), self.time == 5, False, {"time": self.time}

    def render(self):
        return np.full((8, 8, 3), 40 * self.time, np.uint8)

    def _observe(self):
        obs = self.observation_space.sample()
        if isinstance(obs, dict) and "action_mask" in obs:
            obs["action_mask"] = np.roll(np.float32([1, 1, 0]), self.time)
        return obs


SPACES = {
    "vector": lambda: (Box(-1, 1, (3,)), Discrete(3)),
    "mixed": lambda: (Dict(picture=Box(0, 255, (8, 9, 3), np.uint8), room=Discrete(4)), Box(-1, 1, (2,))),
    "masked": lambda: (Dict(action_mask=Box(0, 1, (3,)), place=Box(-1, 1, (2,)), room=Discrete(4)), Discrete(3)),
}


class Mixed(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        width = self.model_config["sizes"]["width"]
        self.convolution = nn.Conv2d(self.observation_space["picture"].shape[-1], width, (8, 9))
        self.rooms = nn.Embedding(self.observation_space["room"].n, width)
        self.policy, self.value = nn.Linear(width, 4), nn.Linear(width, 1)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.policy(self._embed(batch["obs"])).tanh()}

    def compute_values(self, batch, embeddings=None):
        return self.value(self._embed(batch["obs"]))[:, 0]

    def _embed(self, obs):
        return self.convolution(obs["picture"].permute(0, 3, 1, 2) / 255).flatten(1) + self.rooms(obs["room"])


class Recurrent(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.gru, self.policy, self.value = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 3), nn.Linear(4, 1)

    def get_initial_state(self):
        return {"h": np.full(4, 0.5, np.float32)}

    def _forward(self, batch, **kwargs):
        embeddings, state = self.gru(batch["obs"], batch["state_in"]["h"][None].contiguous())
        return {"action_dist_inputs": self.policy(embeddings), "state_out": {"h": state[0]}, "embeddings": embeddings}

    def compute_values(self, batch, embeddings=None):
        return self.value(embeddings)[..., 0]


class ReadsActions(Recurrent):
    def _forward_train(self, batch, **kwargs):
        return self._forward(batch | {"obs": batch["obs"] + batch["actions"][..., None]})


class HasOwnLoss(Recurrent):
    def compute_self_supervised_loss(self, **kwargs):
        return 0


class ReadsRewards(Recurrent):
    def _forward_train(self, batch, **kwargs):
        return self._forward(batch | {"obs": batch["obs"] + batch["rewards"][..., None]})


class PeeksAtRewards(Recurrent):
    def _forward_train(self, batch, **kwargs):
        return self._forward(batch | {"obs": batch["obs"] + batch.get("rewards", torch.zeros(1))[..., None]})


class Annealing(Recurrent):
    def _forward_exploration(self, batch, t=0, **kwargs):
        return self._forward(batch | {"obs": batch["obs"] * (1 + t / 1e5)})


class OverridesForwardTrain(Recurrent):
    def forward_train(self, batch, **kwargs):
        return super().forward_train(batch | {"obs": 2 * batch["obs"]})


class Tempered(TorchCategorical):
    @classmethod
    def from_logits(cls, logits, **kwargs):
        return cls(logits=logits / 5)


class HasTemperedPart(Recurrent):
    def __init__(self, *, observation_space, action_space, inference_only, model_config, catalog_class):
        super().__init__(observation_space=observation_space, action_space=action_space)
        parts = {"child_distribution_cls_struct": [Tempered], "input_lens": [3]}
        self.action_dist_cls = TorchMultiDistribution.get_partial_dist_cls(space=action_space, **parts)


class Masking(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, gain):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        self.layer, self.gain = nn.Linear(obs_space.shape[0], num_outputs + 1), gain

    def forward(self, input_dict, state, seq_lens):
        self.outputs = self.gain * self.layer(input_dict["obs_flat"]) + input_dict["obs"]["place"][:, :1]
        return self.outputs[:, 1:] + torch.log(input_dict["obs"]["action_mask"]).clamp(min=-1e30), state

    def value_function(self):
        return self.outputs[:, 0]


class PeeksAtActions(Masking):
    def forward(self, input_dict, state, seq_lens):
        logits, state = super().forward(input_dict, state, seq_lens)
        return logits + (input_dict["prev_actions"][:, None] if "prev_actions" in input_dict else 0), state


class ForAtari(Masking):
    def __init__(self, *arguments):
        super().__init__(*arguments, gain=1)
        self.layer = nn.Linear(4, self.num_outputs + 1)

    def forward(self, input_dict, state, seq_lens):
        assert input_dict["obs"].shape[1:] == self.obs_space.shape == (84, 84, 4)
        self.outputs = self.layer(input_dict["obs"].mean((1, 2)) / 255)
        return self.outputs[:, 1:], state


class Counting(RLlibCallback):
    def on_algorithm_init(self, *, algorithm, **kwargs):
        self.returns = [algorithm.config.gamma]

    def on_episode_start(self, *, episode, **kwargs):
        episode.custom_data["times"] = []

    def on_episode_step(self, *, episode, env, env_index, **kwargs):
        episode.custom_data["times"].append(env.envs[env_index].unwrapped.time)

    def on_episode_end(self, *, episode, env_runner, metrics_logger, **kwargs):
        metrics_logger.log_value(("time", "total"), sum(episode.custom_data["times"]), window=3)
        metrics_logger.log_value("episodes", 1, reduce="lifetime_sum")
        metrics_logger.log_value("last_runner", env_runner.worker_index, reduce="max")
        metrics_logger.log_value("first", episode.get_observations(0)[0], reduce="percentiles", window=3)
        metrics_logger.log_dict({"action": np.mean(episode.get_actions())}, key="mean", window=7)

    def on_train_result(self, *, algorithm, result, **kwargs):
        self.returns.append(result["env_runners"]["episode_return_mean"])
        result["sum_of_returns"] = sum(self.returns)
        result["episodes_each"] = result["env_runners"]["episodes"] / algorithm.iteration


class Filming(RLlibCallback):
    def on_episode_step(self, *, episode, env, **kwargs):
        episode.custom_data.setdefault("frames", []).append(env.envs[0].render().transpose(2, 0, 1))

    def on_sample_end(self, *, samples, metrics_logger, **kwargs):
        metrics_logger.log_value("sampled", len(samples))
        metrics_logger.log_value("film", np.stack(samples[0].custom_data["frames"])[None], reduce="item_series")


class OldCounting(RLlibCallback):
    def on_episode_step(self, *, episode, base_env, env_index, **kwargs):
        assert episode.last_info_for()["time"] == base_env.get_sub_environments()[env_index].time == episode.length
        episode.user_data["paid"] = episode.user_data.get("paid", 0) + episode.last_reward_for()

    def on_episode_end(self, *, episode, worker, **kwargs):
        episode.custom_metrics["paid"] = episode.user_data["paid"] * worker.worker_index

    def on_train_result(self, *, result, **kwargs):
        result["custom_metrics"]["range"] = result["custom_metrics"]["paid_max"] - result["custom_metrics"]["paid_min"]
        result["done"] = True


class Guessing(MultiAgentEnv):
    """For 5 steps, "teller" is paid its first action, from which it must count on, and "guesser" 1 for a 2."""

    def __init__(self, config):
        super().__init__()
        self.is_strict = config.get("is_strict", True)
        self.agents = self.possible_agents = ["guesser", "teller"]
        self.observation_spaces = dict.fromkeys(self.agents, Box(0, 5, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))

    def reset(self, *, seed=None, options=None):
        self.told = []
        return self._observe(), {}

    def step(self, actions):
        self.told.append(int(actions["teller"]))
        assert self.told[-1] == (self.told[0] + len(self.told) - 1) % 3 or not self.is_strict
        rewards = {"teller": float(self.told[0]), "guesser": float(actions["guesser"] == 2)}
        return self._observe(), rewards, {"__all__": len(self.told) == 5}, {"__all__": False}, {}

    def _observe(self):
        return {agent: np.float32([len(self.told)]) for agent in self.agents}


class Cycling(RLModule):
    """Counts on from a random action."""

    def setup(self):
        self.told = []

    def _forward(self, batch, **kwargs):
        self.told.append((self.told[-1] + self.model_config["by"]) % 3 if self.told else np.random.randint(3))
        return {"actions": np.array(self.told[-1:])}
