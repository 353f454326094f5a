"""State that lies behind a cache, an import in a function's body, or a container that each call fills anew."""

import sys

import pytest
from support import events, small, train
from support.envs import Walk

import steadyrl as rl

MODELS = """
import functools, types
from torch import nn

@functools.lru_cache
def schedule():
    return types.SimpleNamespace(calls=0)

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.kept, self.own = nn.Linear(2, 4), {}, types.SimpleNamespace(calls=0)

    def warmed_up(self, obs, counter):
        counter.calls += self.training
        return self.layer(obs) * (1.0 if counter.calls > 8 else 0.1)

class InAttribute(Base):
    def forward(self, obs):
        return self.warmed_up(obs, self.own)

class InCache(Base):
    def forward(self, obs):
        return self.warmed_up(obs, schedule())

class InImport(Base):
    def forward(self, obs):
        import warm_up_counter
        return self.warmed_up(obs, warm_up_counter)

class Plain(Base):
    def forward(self, obs):
        return self.layer(obs)

class Keeps(Base):
    def forward(self, obs):
        self.kept["features"] = self.layer(obs)
        return self.kept["features"]
"""


@pytest.fixture
def trained(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "warm_up_counter.py").write_text("calls = 0\n")
    monkeypatch.syspath_prepend(tmp_path)

    def trained(name):
        model = {"encoder": f"{tmp_path}/models.py:{name}", "shared": True}
        train(small(Walk, model=model, numerics={"compile": True}), tmp_path / name)
        return rl.load_policy(tmp_path / name).state_dict()["model.value_head.weight"], events(tmp_path / name, "eager")

    yield trained
    sys.modules.pop("warm_up_counter", None)


@pytest.mark.parametrize("name", ["InCache", "InImport"])
def test_a_counter_counts_wherever_it_is_kept(trained, name):
    (wanted, _), (got, eager) = trained("InAttribute"), trained(name)
    assert got.equal(wanted)
    assert "calls" in eager[0]["message"]


def test_features_that_are_kept_in_a_dict_for_one_call_compile(trained):
    (wanted, _), (got, eager) = trained("Plain"), trained("Keeps")
    assert got.equal(wanted)
    assert not eager
