"""The public API is what public_api.txt says, and the manual names all of it."""

import inspect
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch
import typer.main
from pydantic import BaseModel
from support import PROJECT, small, train
from support.probes import NameTheBit

import steadyrl as rl
from steadyrl import client, extend, tasks, tune
from steadyrl.cli import app
from steadyrl.collect.episode_callbacks import EpisodeView
from steadyrl.comparing import Comparison
from steadyrl.hooks.callbacks import RunControl
from steadyrl.report import Report
from steadyrl.rllib import Conversion
from steadyrl.saved_run import SavedRuns, Video
from steadyrl.serving.server import Server
from steadyrl.tune.study import Standing

PINNED = Path(__file__).with_name("public_api.txt")
# Users get these from functions or in callbacks, and never name them.
HANDED_OUT = {
    "report": Report,
    "runs": SavedRuns,
    "video": Video,
    "comparison": Comparison,
    "conversion": Conversion,
    "server": Server,
    "standing": Standing,
    "run": RunControl,
    "episode": EpisodeView,
}
RAYS_RESULTS = (tune.ResultGrid, tune.Result, tune.ExperimentAnalysis)
MADE_BY_STEADYRL = (
    *RAYS_RESULTS,
    rl.Policy,
    rl.SavedRun,
    client.Episode,
    tune.Study,
    tune.Trial,
    extend.Chart,
    *HANDED_OUT.values(),
)
# Only so much of these is public. Their other members serve the built-in algorithms.
PARTLY_PUBLIC = {
    extend.Algorithm: "Settings Model num_envs defaults act value loss feed acting_settings outputs add_target",
    extend.Epochs: "prepare",
    **dict.fromkeys([extend.OffPolicy, extend.Live, extend.Encoder, extend.Head], ""),
    **dict.fromkeys([extend.AlgorithmSettings, extend.OffPolicySettings, extend.ModelSettings], ""),
    extend.HistorySettings: "",
    **dict.fromkeys([tune.ASHAScheduler, tune.PopulationBasedTraining], ""),
    # Their members are Ray Tune's, and docs/from-tune.md lists them.
    **dict.fromkeys([tune.TuneConfig, tune.RunConfig, tune.CheckpointConfig, tune.FailureConfig, tune.CLIReporter], ""),
    **dict.fromkeys([tune.Callback, tune.Stopper, tune.Trainable, tune.Checkpoint, *RAYS_RESULTS], ""),
    **{getattr(tasks, name): "" for name in tasks.__all__},
}


def parameters(function):
    if isinstance(function, type) and issubclass(function, BaseModel):
        return ""  # its keys are settings
    bare = [it.replace(annotation=it.empty) for it in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([it for it in bare if it.name != "self"]))


def members(cls):
    if cls in PARTLY_PUBLIC:
        return PARTLY_PUBLIC[cls].split()
    own = dir(cls) if cls is rl.Trainer else vars(cls)  # it inherits from SavedRun
    return sorted(name for name in {*own, *inspect.get_annotations(cls)} if not name.startswith("_"))


def described(path, thing):
    if not inspect.isclass(thing):
        yield path + (parameters(thing) if inspect.isroutine(thing) else "")
        return
    yield path + ("" if thing in MADE_BY_STEADYRL or issubclass(thing, Exception) else parameters(thing))
    for name in members(thing):
        member = getattr(thing, name, None)
        yield f"{path}.{name}" + (parameters(member) if inspect.isroutine(member) else "")


def python_api():
    for module in (rl, tune, extend, tasks, client):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for name, cls in HANDED_OUT.items():
        yield from described(name, cls)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join([f"steadyrl {name}", *sorted(it for p in command.params for it in p.opts if it[0] == "-")])


def test_the_public_api_is_the_pinned_one():
    """Programs rely on each line: add to the file, but change and remove nothing."""
    assert [*python_api(), *commands()] == PINNED.read_text().splitlines()


def test_the_manual_names_all_of_it():
    page = (PROJECT / "docs" / "api.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", page))))
    assert {line.partition("(")[0].rpartition(".")[2] for line in python_api()} - named == set()
    training = (PROJECT / "docs" / "training.md").read_text()
    assert [line for line in commands() if f"`steadyrl {line.split()[1]}" not in training] == []


def test_the_api_reference_has_all_of_it():
    pages = "".join(page.read_text() for page in (PROJECT / "docs" / "reference").glob("*.md"))
    named = {f"{module.__name__}.{name}" for module in (rl, tune, extend, tasks, client) for name in module.__all__}
    handed_out = {f"{cls.__module__}.{cls.__name__}" for cls in HANDED_OUT.values()}
    assert set(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) >= named | handed_out


def test_a_damaged_file_raises_a_public_error(tmp_path):
    train(small(NameTheBit, stop={"steps": 64}), tmp_path)
    for path in tmp_path.glob("policy/*.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(rl.RunError, match="damaged"):
        rl.load_policy(tmp_path)


class Rewards(extend.Epochs):
    def prepare(self, rollout, live):
        reward = np.where(rollout.acted, rollout.reward, 0).astype(np.float32)
        return {"obs/obs": rollout.obs["obs"], "action": rollout.action["discrete"], "reward": reward}


class Reinforce(extend.Algorithm):
    class Settings(extend.AlgorithmSettings):
        epochs: Annotated[extend.Scheduled, extend.Live(least=1, whole=True)] = 1

    def __init__(self, spaces, observations, model, settings):
        super().__init__(spaces, observations, model, settings)
        self.body = extend.Encoder(observations, model, model.hidden)
        self.head = extend.Head(self.body.size, *spaces.choices)
        self.acting_noise = {"lots": ("gumbel", tuple(spaces.choices))}

    def act(self, features, memory, noise, live):
        logits = self.head(self.body(features)) + (noise["lots"] if noise else 0)
        return extend.Decision({"discrete": logits.argmax(-1, keepdim=True)}, extras={}, memory={})

    def feed(self, context):
        return Rewards(context, minibatch_size=32)

    def loss(self, batch, noise, live):
        log_chances = self.head(self.body(self.observe(batch["obs"]))).log_softmax(-1)
        return extend.Loss(-torch.dot(log_chances.gather(1, batch["action"])[:, 0] * batch["reward"], batch["weight"]))


def test_an_on_policy_algorithm_needs_only_public_names(tmp_path):
    train(small(NameTheBit, stop={"steps": 512}) | {"algorithm": {"name": Reinforce, "lr": 0.05}}, tmp_path)
    assert (
        rl.evaluate(tmp_path, {"evaluation.sample": True, "algorithm.name": Reinforce}, episodes=50)["return_mean"]
        > 0.8
    )
