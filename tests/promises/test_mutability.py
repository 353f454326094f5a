"""`set` and a resume agree on what may change, and judge by the settings in force."""

import shlex

import pytest
from support import off_policy, small, train
from support.envs import Walk

import steadyrl as rl
from steadyrl.core.documents import parse_overrides

CHANGES = {
    "algorithm.batch_size": (8, True),
    "algorithm.optimizer": ("torch.optim:RMSprop", False),
    "algorithm.dueling": (False, False),
    "algorithm.average_over": (10, False),
    "algorithm.reward_scale": (2.0, False),
    "model.activation": ("tanh", True),
    "model.hidden": ([4], False),
    "observations.frame_stack": (2, False),
    "num_envs": (2, True),
    "report_every": (32, True),
    "seed": (1, False),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("key", CHANGES)
def test_set_advises_a_resume_exactly_when_that_would_work(tmp_path, key):
    value, resumes = CHANGES[key]
    with rl.Trainer(off_policy("dqn", Walk), out=tmp_path) as trainer:
        trainer.train()
        with pytest.raises(rl.InputError, match="steadyrl resume" if resumes else "Start a new one") as refusal:
            trainer.set({key: value})
    if resumes:
        advised = parse_overrides(shlex.split(str(refusal.value))[-1:])
        assert advised == {key: value}
        assert rl.Trainer.resume(tmp_path, advised).run()["status"] == "finished"
    else:
        with pytest.raises(rl.InputError, match="new"):
            rl.Trainer.resume(tmp_path, {key: value})


def test_a_setting_has_an_effect_or_none_by_the_values_in_force(tmp_path):
    with rl.Trainer(off_policy("sac", "Pendulum-v1", algorithm={"alpha": 0.2}), out=tmp_path) as trainer:
        with pytest.raises(rl.InputError, match="no effect"):
            trainer.set(target_entropy=-2)
        trainer.set(alpha=None, target_entropy=-2)
        assert trainer.train()["policies"]["default"]["target_entropy"] == -2
        trainer.set(alpha=0.1)
        with pytest.raises(rl.InputError, match="no effect"):
            trainer.set(target_entropy=-3)
    assert rl.Trainer.resume(tmp_path).run()["status"] == "finished"


def test_a_config_shows_no_default_that_the_env_may_replace(tmp_path):
    config = rl.Config(small(Walk))
    assert (config.algorithm.epochs, config.algorithm.lr, config.observations.normalize) == (2, None, None)
    with rl.Trainer(config, out=tmp_path) as trainer:
        assert trainer.config.algorithm.lr == trainer.train()["policies"]["default"]["lr"]
        assert trainer.config.observations.normalize is True


def test_a_fixed_setting_may_be_repeated(tmp_path):
    train(small(Walk), tmp_path)
    same = {"stop.steps": 320, "seed": 0, "model.hidden": (16,), "algorithm.optimizer": "adamw"}
    assert rl.Trainer.resume(tmp_path, same).run()["steps"] == 320
