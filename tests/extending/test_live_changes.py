"""What is reported is what is used, whenever it is set."""

import pytest
import torch
from support import command, events, off_policy, outcome, parts, rows, same_bits, small, start_command, train, wait_for
from support.envs import Walk
from support.probes import Peak

import steadyrl as rl
from steadyrl.core.documents import to_yaml
from steadyrl.hooks.remote_control import ask
from steadyrl.runs.folder import RunFolder

SCHEDULED = {"lr": [[0, 1e-3], [10_000, 1e-4]], "weight_decay": 0.1, "optimizer": "adamw"}
ALGORITHMS = {
    "ppo": small(Walk, algorithm=SCHEDULED),
    "sac": off_policy("sac", Peak, algorithm=SCHEDULED | {"actor_lr": 0.01}),
    **{name: off_policy(name, Walk, algorithm=SCHEDULED) for name in ("dqn", "rainbow", "apex")},
}
LONG = {"stop": {"steps": 10**9}}


class Levels(Walk):
    def __init__(self, level=0):
        super().__init__(length=10)
        self.level = level

    def reconfigure(self, level):
        self.level = level

    def reset(self, **arguments):
        self.offset = self.level
        return super().reset(**arguments)

    def step(self, action):
        assert self.offset == self.level, "the level changed within an episode"
        return *super().step(action)[:4], {"metrics": {"level": self.level}}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_rate_of_zero_holds_every_bit_and_a_new_rate_moves_them(name, compiled, tmp_path, monkeypatch):
    with rl.Trainer(ALGORITHMS[name] | LONG | {"numerics": {"compile": compiled}}, out=tmp_path) as trainer:
        trainer.train()
        monkeypatch.setattr("steadyrl.nets.program.compile_step", None)  # nothing may be compiled again
        trainer.set(lr=0)
        before = trainer.weights()
        row = trainer.train()["policies"]["default"]
        assert {value for key, value in row.items() if key.endswith("lr")} == {0}
        assert same_bits(trainer.weights(), before)
        trainer.set(lr=2e-3)
        assert trainer.train()["policies"]["default"]["lr"] == 2e-3
        assert not any(torch.equal(before[key], it) for key, it in trainer.weights().items() if "weight" in key)
    assert [(event["steps"], event["changes"]) for event in events(tmp_path, "set")] == [
        (64, {"algorithm.lr": 0}),
        (128, {"algorithm.lr": 2e-3}),
    ]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_after_a_new_rate_the_weights_move_as_under_torchs_adam(name, compiled, tmp_path):
    own = {"optimizer": "torch.optim:AdamW", "optimizer_config": {"eps": 1e-5}}
    moves = []
    for optimizer in ({"adam_epsilon": 1e-5}, own):
        config = ALGORITHMS[name] | LONG | {"numerics": {"compile": compiled}}
        config["algorithm"] = config["algorithm"] | optimizer
        with rl.Trainer(config, out=tmp_path / str(len(moves))) as trainer:
            trainer.train()
            before = trainer.weights()
            trainer.set(lr=5e-3)
            trainer.train()
            moves.append(torch.cat([(it - before[key]).flatten() for key, it in trainer.weights().items()]))
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[1].norm()


EFFECTS = {
    "ppo": (
        small(Peak, algorithm={"lr": 0.02, "kl_penalty": 0.2, "value_clip": 9, "extra_loss": parts.shrink}),
        {"lr": 0.1, "clip": 0.001, "epochs": 3, "entropy_coef": 1, "value_coef": 0, "target_kl": 1e-9},
        {"grad_clip": 1e-6, "weight_decay": 1, "value_clip": 1e-4, "kl_penalty_target": 99, "extra_loss_coef": 0},
    ),
    "ppo over time": (small(Walk), {"gamma": 0.5, "gae_lambda": 0.5}, {}),
    "dqn": (
        off_policy("dqn", Walk, algorithm={"replay": {"prioritized": True}, "target_sync_every": 32}),
        {"gamma": 0.5, "epsilon": 0, "updates_per_step": 0.5, "tau": 0.1, "target_sync_every": 10_000},
        {"replay.importance_exponent": 0},
    ),
    "sac": (
        off_policy("sac", Peak),
        {"actor_lr": 0.1, "critic_lr": 0.1, "alpha_lr": 0.1, "target_entropy": 5, "epsilon": 1},
        {"logit_penalty": 1, "noise_exponent": 0},
    ),
    "cloning": (off_policy("sac", Peak, algorithm={"cloning_coef": 1}), {"cloning_coef": 0}, {}),
    "curiosity": (small(Walk, algorithm={"curiosity": 1}), {"curiosity": 0, "curiosity_lr": 0.1}, {}),
    "discrete sac": (off_policy("sac", Walk), {"target_entropy_share": 1}, {}),
    "fixed temperature": (off_policy("sac", Peak, algorithm={"alpha": 0.1}), {"alpha": 5}, {}),
    "apex": (off_policy("apex", Walk, policy_lag=0), {"epsilon_spread": 0}, {}),
}


def weights_after(config, out, changes):
    with rl.Trainer(config | LONG, out=out) as trainer:
        trainer.train()
        if changes:
            trainer.set(changes)
        trainer.train()
        trainer.train()
        return trainer.weights(), {f"algorithm.{name}" for name, _ in trainer.config.algorithm.live_settings()}


def test_every_live_setting_changes_the_weights(tmp_path):
    tried, live = set(), set()
    for case, (config, *changes) in EFFECTS.items():
        unchanged, names = weights_after(config, tmp_path / case, {})
        live |= names
        for name, value in (changes[0] | changes[1]).items():
            changed, _ = weights_after(config, tmp_path / f"{case} {name}", {f"algorithm.{name}": value})
            assert not same_bits(changed, unchanged), f"{name} has no effect under {case}"
            tried.add(f"algorithm.{name}")
    assert tried == live


def test_a_schedule_can_be_set_and_epochs_count_as_set(tmp_path):
    with rl.Trainer(small(Walk), out=tmp_path) as trainer:
        trainer.set({"algorithm": {"lr": [[0, 0.004], [256, 0]]}}, epochs=3)
        trainer.run()
    logged = [row["policies"]["default"] for row in rows(tmp_path)]
    assert [(row["lr"], row["updates"]) for row in logged] == [(0.003, 6), (0.002, 12), (0.001, 18), (0, 24)]


@pytest.mark.parametrize("config", [small(Walk), off_policy("dqn", Walk)], ids=["ppo", "dqn"])
def test_freezing_holds_everything_until_it_is_undone(config, tmp_path):
    config = config | LONG | {"model": {"encoder": parts.Noisy, "hidden": [4]}}
    with rl.Trainer(config, out=tmp_path) as trainer:

        def everything():
            trainer.save()
            state = RunFolder.open(tmp_path).checkpoints.latest()[1]["run"]["learners"]["default"]
            return {name: array.tobytes() for name, array in state["tensors"].items()}, state["updates"]

        trainer.train()
        trainer.freeze()
        before = everything()
        assert trainer.train()["policies"]["default"]["frozen"]
        assert everything() == before
        trainer.unfreeze()
        trainer.train()
        assert everything()[1] == before[1] + 4  # what fell due while it was frozen is not made up


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"entropy_coeff": 0.1}, "Did you mean entropy_coef"),
        ({"clip": -1}, "at least 0"),
        ({"minibatch_size": 8}, "steadyrl resume RUN algorithm.minibatch_size=8"),
        ({"model.hidden": [4]}, "initial_weights"),
        ({"kl_penalty_target": 0.1}, "no effect"),
        ({"env_config.length": 3}, r"no method reconfigure\("),
        ({"policies.other.algorithm.lr": 0}, "not a setting"),
    ],
)
def test_a_change_with_a_mistake_in_it_changes_nothing(change, message, tmp_path):
    with rl.Trainer(small(Walk), out=tmp_path) as trainer:
        with pytest.raises(rl.InputError, match=message):
            trainer.set({"lr": 0, **change})
        assert trainer.train()["policies"]["default"]["lr"] > 0
    assert not events(tmp_path, "set")


class Steering:
    """Uses every moment, and has a state of its own."""

    def __init__(self):
        self.reports = 0

    def on_episode_end(self, env, episode):
        if (episode.env_index, episode.number) == (2, 3):
            episode.set({"env_config.level": 3}, clip=0.1)
        return {"last_place": env.place}

    def on_report(self, run, row):
        self.reports += 1
        run.set(entropy_coef=0.01 * self.reports)
        return {"reports": self.reports}

    def on_evaluation(self, run, evaluation):
        if run.steps >= 512:
            run.stop("enough")
        return {"doubled": 2 * evaluation["return_mean"]}

    def on_checkpoint(self, run):
        (run.out / f"saved-{run.steps}").touch()

    def state_dict(self):
        return {"reports": self.reports}

    def load_state_dict(self, state):
        self.reports = state["reports"]


def test_callbacks_and_a_curriculum_keep_the_bits_across_workers_and_a_resume(tmp_path):
    schedule = {"level": {"schedule": [[0, 1], [64, 2]]}}
    config = small(Levels, env_config=schedule, callbacks=[Steering], evaluation={"every": 128, "episodes": 2}) | LONG
    assert "enough" in train(config, tmp_path / "whole")["reason"]
    train(config | {"stop": {"steps": 320}}, tmp_path / "parts", workers=3)
    rl.Trainer.resume(tmp_path / "parts", LONG, workers=2).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    first, *_, last = rows(tmp_path / "whole")
    assert (first["custom"]["level"], last["custom"]["level"], last["custom"]["reports"]) == (1, 3, 8)
    assert "last_place" in last["custom"]
    assert last["evaluation"]["custom"]["doubled"] == 2 * last["evaluation"]["return_mean"]
    assert (tmp_path / "whole/saved-512").exists()


def test_a_misspelt_callback_is_refused():
    class Misspelt:
        def on_episode_ends(self, env, episode): ...

    with pytest.raises(rl.InputError, match="Did you mean on_episode_end"):
        rl.Config(small(Walk, callbacks=[Misspelt]))


def test_a_rate_given_to_resume_holds_from_there_and_the_folder_still_repeats(tmp_path):
    with rl.Trainer(small(Walk), out=tmp_path / "run") as trainer:
        trainer.run()
    with rl.Trainer.resume(tmp_path / "run", {"algorithm.lr": 0, "stop.steps": 320}) as resumed:
        assert resumed.train()["policies"]["default"]["lr"] == 0
        assert same_bits(resumed.weights(), trainer.weights())
    train(tmp_path / "run/config.yaml", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(tmp_path / "run")


def test_a_change_from_another_terminal_survives_a_kill_just_after_it(tmp_path):
    config, run = small("support.envs:Slow", algorithm=SCHEDULED, checkpoint={"every": None}) | LONG, tmp_path / "run"
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    process = start_command("train", tmp_path / "config.yaml", "--out", run)
    try:
        wait_for(lambda: (run / "metrics.jsonl").exists())
        assert "at least 0" in ask(RunFolder.open(run), {"set": {"lr": -1}, "policy": None})["error"]
        result = command("set", run, "lr=0")
    finally:
        process.kill()
        process.communicate()
    (change,) = events(run, "set")
    assert (result.returncode, result.stdout) == (0, f"algorithm.lr = 0.0, from step {change['steps']:,}\n")
    refused = command("set", run, "lr=1")
    assert (refused.returncode, "steadyrl resume" in refused.stderr) == (2, True)

    with rl.Trainer.resume(run, {"stop.steps": change["steps"] + 128}) as trainer:
        while trainer.steps < change["steps"]:
            assert trainer.train()["policies"]["default"]["lr"] > 0
        before = trainer.weights()
        trainer.run()
    assert same_bits(trainer.weights(), before)
    assert (rows(run)[-1]["policies"]["default"]["lr"], events(run, "set")) == (0, [change])


def test_a_callbacks_change_in_a_closing_report_does_not_reach_an_extended_run(tmp_path):
    class Counting:
        def on_report(self, run, row):
            run.set(entropy_coef=row["steps"] / 100)

    config = small(Walk, callbacks=[Counting], report_every=128)
    train(config, tmp_path / "whole")
    for steps in (192, 256):
        train(config | {"stop": {"steps": steps}}, tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_a_metric_that_a_callback_adds_to_reports_can_stop_the_run(tmp_path):
    class Scoring:
        def on_report(self, run, row):
            return {"score": torch.tensor(row["steps"] / 2)}

    config = small(Walk, callbacks=[Scoring], stop={"custom.score": 64})
    assert train(config, tmp_path)["steps"] == 128
    with pytest.warns(RuntimeWarning, match="nothing left to do"):
        assert train(config, tmp_path, resume=True)["steps"] == 128


class Demanding:
    def __init__(self, path): ...

    def on_report(self, run, row): ...


class Answering:
    def on_report(self, run, row):
        return True


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (small(Walk, callbacks=[Demanding]), rl.InputError, "callbacks .*without arguments"),
        (small(Walk, callbacks=[Answering]), rl.RunError, "on_report .*a dict of metrics"),
        (small(Levels, env_config={"level": {"schedule": [[0, 0.5], [9, "hard"]]}}), rl.InputError, "only numbers"),
    ],
)
def test_a_mistake_in_a_callback_or_a_curriculum_shows_by_the_first_report(config, error, message, tmp_path):
    with pytest.raises(error, match=message):
        rl.Trainer(config, out=tmp_path).train()


def test_changes_written_into_a_config_are_read_as_set_reads_them(tmp_path):
    changes = [{"steps": 64, "set": {"algorithm": {"lr": 0}}}, {"steps": 128, "set": {"policies.default.lr": 0.5}}]
    train(small(Walk, algorithm={"lr": 0.1}, changes=changes), tmp_path)
    assert [row["policies"]["default"]["lr"] for row in rows(tmp_path)] == [0.1, 0, 0.5, 0.5]


def test_a_keyword_is_laid_over_its_section_and_keeps_the_algorithm():
    algorithm = rl.Config(off_policy("dqn", Walk), algorithm={"lr": 0.5}).algorithm
    assert (algorithm.name, algorithm.batch_size, algorithm.lr) == ("dqn", 16, 0.5)


@pytest.mark.parametrize("section", [{"algorithm": {"gamma": 0.9}}, {"model": {"hidden": [8]}}])
def test_a_section_that_no_policy_inherits_is_refused(section):
    with pytest.raises(rl.InputError, match="would have no effect"):
        rl.Config(env=Walk, policies={"default": {"algorithm": "dqn"}}, **section)


@pytest.mark.parametrize("moment", ["on_report", "on_episode_end"])
def test_a_callback_that_fails_loses_no_training(moment, tmp_path):
    def mistake(self, first, second):
        (first if moment == "on_report" else second).set(entropy_coeff=0)

    config = small(Walk, env_config={"length": 5}, callbacks=[type("Failing", (), {moment: mistake})])
    with pytest.raises(rl.RunError, match=f"{moment}.*Did you mean entropy_coef"):
        train(config, tmp_path)
    assert RunFolder.open(tmp_path).checkpoints.steps() == [64]


def test_evaluating_a_curriculum_at_its_first_level_is_pointed_out(tmp_path):
    config = small(Levels, env_config={"level": {"schedule": [[0, 1], [64, 2]]}}, evaluation={"every": 128})
    with pytest.warns(RuntimeWarning, match=r"evaluation\.env_config\.level"):
        train(config, tmp_path)
    with pytest.warns(RuntimeWarning, match="evaluated at its first value"):
        assert rl.evaluate(tmp_path)["custom"]["level"] == 1
    assert rl.evaluate(tmp_path, {"env_config.level": 2})["custom"]["level"] == 2
