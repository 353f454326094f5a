"""A learner whose device is not the host. Without a GPU, "cpu:0" is such a device: its memory is apart from the
host's, so a copy that is missing shows as it would on a GPU. Only pinning, streams and graphs need the real thing.
"""

import numpy as np
import pytest
import torch
from support import events, off_policy, outcome, parts, small, summary, train
from support.envs import Catch, Walk

import steadyrl as rl
from steadyrl.compiler import NotCompilable
from steadyrl.compiler.cuda import outside_memory
from steadyrl.compiler.record import record
from steadyrl.driver import assembly
from steadyrl.learning.guards import Incidents
from steadyrl.learning.learner import Learner
from steadyrl.nets import columns
from steadyrl.nets.columns import Rows, Storage, as_column, blank_column, write_rows
from steadyrl.nets.program import Program

APART = "cpu:0"
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = [APART, pytest.param("cuda", marks=needs_a_gpu)]
STACKED = {"observations": {"frame_stack": 3}, "model": {"conv": [[4, 3, 2]]}}
CONFIGS = {
    "ppo": small(Catch, **STACKED),
    "apex": off_policy("apex", Catch, algorithm={"replay": {"capacity": 100}}, **STACKED),
    "sac": off_policy("sac", "Pendulum-v1"),
}


def learn_apart(patch, memory):
    def learner(name, blueprint, numerics, storage, **others):
        return Learner(name, blueprint, numerics.model_copy(update={"device": APART}), Storage(APART), **others)

    patch.setattr(columns, "total_memory", lambda device: memory)
    patch.setattr(assembly, "Learner", learner)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_run_that_moves_between_memories_equals_one_that_stays_on_the_host(name, tmp_path, monkeypatch):
    train(CONFIGS[name] | {"stop": {"steps": 320}}, tmp_path / "host")
    train(CONFIGS[name] | {"stop": {"steps": 64}}, run := tmp_path / "moved")
    for steps, memory in ((256, 10**9), (320, 0)):
        learn_apart(monkeypatch, memory)
        rl.Trainer.resume(run, {"stop.steps": steps}).run()
    assert outcome(run) == outcome(tmp_path / "host")
    fitted, refused = (event["message"] for event in events(run, "storage"))
    assert "are kept on cpu:0" in fitted and "stay in the host's memory" in refused
    assert not events(tmp_path / "host", "storage")


def test_policies_share_half_of_the_device(monkeypatch):
    monkeypatch.setattr(columns, "total_memory", lambda device: 200)
    storage = Storage(APART)
    assert [storage.place("Rows", size) for size in (60, 60, 40, 1)] == [APART, "cpu", APART, "cpu"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_a_program_sees_each_batch_and_no_earlier_one(device, compiled):
    def function(batch):
        total = (batch["near"].float().sum((1, 2)) + batch["far"].float()) * batch["scale"]
        return {"total": total, "large": total > 1500}

    generator, program = np.random.default_rng(0), None
    for scale in np.arange(1, 6, dtype=np.float32):
        near, far = generator.integers(0, 256, (50, 3), np.uint8), generator.integers(0, 9, 50)
        stacks, places = generator.integers(0, 50, (7, 2)), generator.integers(0, 50, 7)
        batch = {"scale": np.array(scale), "near": Rows(as_column(near, device), stacks), "far": Rows(far, places)}
        program = program or Program(function, batch, compiled=compiled, device=device)
        outputs, expected = program(batch), (near[stacks].sum((1, 2)) + far[places]) * scale
        np.testing.assert_equal(outputs, {"total": expected, "large": expected > 1500})
    assert program.why_eager is None and program.inputs["near"].shape == (7, 2)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_the_worst_batch_outlasts_its_rows(device):
    column, incidents = blank_column(np.zeros(1, np.int64), 4, device), Incidents()
    write_rows(column, 1, np.array([7, 8, 9]))
    for place, norm in ((1, 1.0), (2, 5.0), (3, 2.0)):
        incidents.note_batch({"obs": Rows(column, np.array([place, 0]))}, norm)
    incidents.note_phase(3, 0, 0)
    write_rows(column, 0, np.full(4, -1))
    assert incidents.batch["obs"].tolist() == [8, 0]


def test_work_that_a_cuda_graph_would_not_repeat_is_refused():
    total = torch.zeros(())
    with pytest.raises(NotCompilable, match="writes to both"):
        outside_memory(record(lambda: total.add_(1)))
    with pytest.raises(NotCompilable, match="random numbers on the CPU"):
        outside_memory(record(lambda: total * torch.rand(())))


@needs_a_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_run_on_a_gpu_is_a_graph_and_goes_on_on_the_cpu(name, precision, tmp_path):
    train(CONFIGS[name] | {"numerics": {"device": "cuda", "compile": True, "precision": precision}}, tmp_path)
    assert not events(tmp_path, "eager") and "are kept on cuda" in events(tmp_path, "storage")[0]["message"]
    updates = summary(tmp_path)["policies"]["default"]["updates"]
    ending = rl.Trainer.resume(tmp_path, {"stop.steps": 384, "numerics.device": "cpu"}).run()
    assert ending["policies"]["default"]["updates"] > updates > 0 and not events(tmp_path, "state_lost")


@needs_a_gpu
def test_dropout_in_a_graph_goes_on_exactly_after_a_resume(tmp_path):
    config = off_policy("dqn", Walk, model={"encoder": parts.Noisy}, numerics={"device": "cuda", "compile": True})
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 128}}, tmp_path / "resumed")
    rl.Trainer.resume(tmp_path / "resumed", {"stop.steps": 256}).run()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
