"""`Sequence`, `Graph` and `Text` observations."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from support import off_policy, outcome, small, train
from torch import nn

import steadyrl as rl
from steadyrl.core.spaces import Space, SpaceSettings

SPACES = [
    Sequence(Box(1, 2, (2,))),
    Sequence(Box(-1, 1, (2, 3)), stack=True),
    Sequence(Dict(kind=Discrete(3, start=1), place=Box(0, 1, (2,)))),
    Sequence(Dict(kind=MultiDiscrete([2, 3]), place=Box(0, 1, (2,))), stack=True),
    Graph(Box(0, 1, (2,)), Discrete(3)),
    Text(6, charset="zab "),
    Dict(goal=Text(4), rest=Tuple([Sequence(Discrete(4)), Box(0, 1, (1,))])),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_padding_loses_nothing(space):
    ours = Space.from_state(Space.of_observations(space, SpaceSettings(max_edges=100)).state())
    space.seed(0)
    for _ in range(10):
        value = space.sample()
        arrays = ours.read(value)
        assert {key: (it.shape, it.dtype) for key, it in arrays.items()} == {
            key: (part.shape, part.dtype) for key, part in ours.parts.items()
        }
        back = ours.unflatten({key: it[None] for key, it in arrays.items()}, 0)
        if isinstance(value, GraphInstance):
            value = value._replace(edge_links=value.edge_links.astype(np.int64))
        assert data_equivalence(back, value, exact=True)
        assert value in ours.to_gymnasium()


def test_the_layout_is_the_documented_one():
    space = Dict(map=Graph(Discrete(9), None), word=Text(3, charset="ba"))
    graph = GraphInstance(np.array([5, 6]), None, np.array([[1, 0]]))
    arrays = Space.of_observations(space, SpaceSettings(max_length=3, max_edges=2)).read({"map": graph, "word": "ba"})
    assert {key: it.tolist() for key, it in arrays.items()} == {
        "map/nodes": [5, 6, 0],
        "map/node_mask": [True, True, False],
        "map/edge_links": [[1, 0], [0, 0]],
        "map/edge_mask": [True, False],
        "word/tokens": [2, 1, 0],
        "word/mask": [True, True, False],
    }


class Words(gym.Env):
    """Pays for saying whether the word holds a b."""

    observation_space, action_space = Text(4, charset="ab"), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word = "".join(self.np_random.choice(["a", "a", "b"], self.np_random.integers(1, 5)))
        return self.word, {}

    def step(self, action):
        return self.word, float(action == ("b" in self.word)), True, False, {}


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 8)

    def forward(self, obs):
        return (self.embedding(obs["tokens"]) * obs["mask"][..., None]).sum(1) / obs["mask"].sum(1, keepdim=True)


@pytest.mark.parametrize("model", [{}, {"encoder": Bag}], ids=["built-in", "own"])
def test_text_is_learned_from(tmp_path, model):
    train(small(Words, model=model, algorithm={"lr": 0.02}, stop={"steps": 1536}), tmp_path)
    policy, words = rl.load_policy(tmp_path, code={"model.encoder": Bag}), ["a", "aaaa", "b", "abab"]
    assert [policy.act(word) for word in words] == [0, 0, 1, 1]
    assert policy.act_batch(words)[0].tolist() == [0, 0, 1, 1]


class Rings(gym.Env):
    observation_space, action_space = Graph(Box(0, 1, (2,)), Box(0, 1, (1,))), Discrete(2)

    def ring(self):
        size = int(self.np_random.integers(1, 6))
        nodes, edges = (self.np_random.random((size, it), np.float32) for it in (2, 1))
        return GraphInstance(nodes, edges, np.int32([[it, (it + 1) % size] for it in range(size)]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.ring(), {}

    def step(self, action):
        return self.ring(), float(action), bool(self.np_random.random() < 0.1), False, {}


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, obs):
        senders = obs["nodes"].gather(1, obs["edge_links"][..., :1].expand(-1, -1, 2))
        return (self.layer(torch.cat([senders, obs["edges"]], -1)) * obs["edge_mask"][..., None]).sum(1)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_run_on_graphs_resumes_exactly(tmp_path, name):
    settings = {"model": {"encoder": Messages}, "spaces": {"max_length": 5, "max_edges": 5}}
    config = small(Rings, **settings) if name == "ppo" else off_policy(name, Rings, **settings)
    train(config, tmp_path / "whole")
    for steps in (128, 256):
        train(config | {"stop": {"steps": steps}}, tmp_path / "halves", resume=True)
    assert outcome(tmp_path / "halves") == outcome(tmp_path / "whole")


def test_what_cannot_be_read_is_refused_with_its_setting(tmp_path):
    with pytest.raises(rl.InputError, match=r"model\.encoder is needed for a Graph"):
        train(small(Rings), tmp_path / "built-in")
    with pytest.raises(rl.InputError, match=r"room for 4\. Raise spaces\.max_length"):
        train(small(Rings, model={"encoder": Messages}, spaces={"max_length": 4}), tmp_path / "short")
