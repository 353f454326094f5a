"""A learner whose device is not the host. Without a GPU, "cpu:0" is such a device: its memory is apart from the
host's, so a copy that is missing shows as it would on a GPU. Only pinning, streams and graphs need the real thing.
"""

import os

import numpy as np
import pytest
import torch
from support import events, off_policy, outcome, parts, small, summary, train
from support.envs import Catch, Walk

import steadyrl as rl
from steadyrl.compiler import NotCompilable, compile_step
from steadyrl.compiler.cuda import outside_memory
from steadyrl.compiler.record import record
from steadyrl.driver import assembly
from steadyrl.learning.incidents import Incidents
from steadyrl.learning.learner import Learner
from steadyrl.nets import columns
from steadyrl.nets.columns import Mirror, Rows, Storage, as_column, blank_column, write_rows
from steadyrl.nets.program import Program
from steadyrl.nets.torch_settings import torch_settings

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
    def learner(name, policy_spec, numerics, storage, **others):
        return Learner(name, policy_spec, numerics.model_copy(update={"device": APART}), Storage(APART), **others)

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


class Sound(torch.nn.Linear):
    def __init__(self, fault, dropout):
        super().__init__(2, 4)
        self.fault, self.dropout = fault, torch.nn.Dropout(dropout)

    def forward(self, obs):
        return self.dropout(super().forward(obs))


class Faulty(Sound):
    def forward(self, obs):
        features = super().forward(obs)
        return features + 5 if self.fault == "value" else features.detach() + 0 * features


@pytest.mark.parametrize(("fault", "dropout"), [("value", 0.0), ("gradient", 0.0), ("value", 0.5)])
def test_a_device_that_computes_otherwise_than_the_cpu_is_not_trusted(fault, dropout, tmp_path, monkeypatch):
    learn_apart(monkeypatch, 10**9)
    model = {"encoder": Sound, "config": {"fault": fault, "dropout": dropout}}
    with rl.Trainer(off_policy("dqn", Walk, model=model), out=tmp_path) as trainer:
        for module in trainer._learner(None).algorithm.modules():
            if isinstance(module, Sound):
                module.__class__ = Faulty  # on the device only
        with pytest.raises(rl.RunError, match="cpu:0 does not compute the first update as the CPU does"):
            trainer.run()


def test_a_model_with_state_and_dropout_keeps_its_bits_through_the_comparison(tmp_path, monkeypatch):
    class Counting(parts.Noisy):
        calls = None

        def forward(self, obs):
            self.calls = (self.calls or 0) + self.training
            return super().forward(obs) * (1 + self.calls)

    config = small(Walk, model={"encoder": Counting}, stop={"steps": 64})
    on_the_host = train(config, tmp_path / "host")
    learn_apart(monkeypatch, 10**9)
    assert train(config, tmp_path / "apart")["policies"] == on_the_host["policies"]


@pytest.mark.parametrize("tf32", [False, True])
def test_cuda_is_deterministic_and_without_tf32_only_while_we_compute(tf32, monkeypatch):
    def switches():
        cudnn = torch.backends.cudnn
        tf32 = cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        return *tf32, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
    before = switches()
    with pytest.raises(rl.RunError, match=r"put_.*numerics\.reproducible"), torch_settings("cuda", tf32=tf32):
        assert switches() == (tf32, tf32, False, True) and os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert switches() == before


def test_every_layer_learns_in_bf16_though_it_first_runs_without_gradients(tmp_path):
    with rl.Trainer(
        off_policy("dqn", Walk, numerics={"precision": "bf16"}, stop={"steps": 64}), out=tmp_path
    ) as trainer:
        before = trainer.weights()
        trainer.run()
    assert not any(after.equal(before[name]) for name, after in trainer.weights().items())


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
        incidents.note_batch({"obs": Rows(column, np.array([[place, 0]]))}, 0, norm)
    incidents.note_iteration(3, 0, 0)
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


@needs_a_gpu
def test_two_runs_with_convolutions_on_a_gpu_have_the_same_bits(tmp_path):
    config = CONFIGS["ppo"] | {"numerics": {"device": "cuda"}}
    assert train(config, tmp_path / "a")["policies"] == train(config, tmp_path / "b")["policies"]


@needs_a_gpu
def test_graphs_need_no_c_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    train(CONFIGS["sac"] | {"numerics": {"device": "cuda"}}, tmp_path)
    assert [event["message"].split()[0] for event in events(tmp_path, "eager")] == ["Acting"]


@needs_a_gpu
def test_graphs_share_their_scratch_and_replay_in_any_order():
    totals = torch.zeros(3, device="cuda")
    steps = [
        compile_step(lambda n=n: totals[n].add_(torch.full((2**26,), n + 1.0, device="cuda").amax())) for n in range(3)
    ]
    for n in (2, 0, 1, 0):
        steps[n]()
    assert totals.tolist() == [2, 2, 3] and len({step.graph.pool() for step in steps}) == 1


@needs_a_gpu
def test_an_upload_is_over_before_its_arrays_are_written_again():
    mirror = Mirror({"x": torch.zeros(2**20)}, "cuda")
    mirror.arrays["x"][...] = 1
    torch.cuda._sleep(10**8)
    mirror.upload()
    mirror.await_upload()
    mirror.arrays["x"][...] = 2
    assert mirror.tensors["x"].amax() == 1
