import numpy as np
import pytest
import safetensors.numpy
import torch
from support import events, rows, small, summary, train
from support.faults import Target, root_of_the_first_component

import steadyrl as rl

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SAC = {"name": "sac", "batch_size": 16, "learning_starts": 32, "updates_per_step": 0.1}
OVERFLOW = {"value_coef": [[128, 0.5], [129, 1e300]]}


def with_sac(config):
    return config | {"algorithm": SAC, "observations": {"normalize": True}}


def is_finite(run):
    return all(tensor.isfinite().all() for tensor in rl.load_policy(run).state_dict().values())


@pytest.mark.parametrize("adapt", [dict, with_sac])
@pytest.mark.parametrize(("where", "value", "named"), [(1, "nan", "obs[1]"), ("reward", "-inf", "the reward")])
def test_a_value_that_is_not_finite_is_named_and_reaches_nothing(adapt, where, value, named, tmp_path):
    def env(env_index):
        return Target(spoil=[23, where, value] if env_index == 2 else None)

    train(adapt(small(env)), tmp_path)
    (finding,) = events(tmp_path, "finding")
    assert (finding["code"], finding["severity"]) == ("non_finite", "error")
    assert f"Env 2 gave {value} as {named}, at step {22 * 4 + 2}." in finding["message"]
    assert is_finite(tmp_path)
    assert rows(tmp_path)[-1]["policies"]["default"]["skipped_updates"] == 0
    assert all(row["return_mean"] is not None for row in rows(tmp_path))


def test_a_spoilt_observation_trains_as_a_zero_would(tmp_path):
    spoilt, zero = (train(small(Target, env_config={"spoil": [5, 2, it]}), tmp_path / it) for it in ("inf", "0"))
    assert spoilt["policies"] == zero["policies"]


def test_without_guards_the_same_fault_destroys_the_weights(tmp_path):
    config = small(Target, env_config={"spoil": [60, "reward", "nan"]}, algorithm={"guards": False})
    assert [finding["code"] for finding in train(config, tmp_path)["findings"]] == ["non_finite"]
    assert not is_finite(tmp_path)


def test_a_guard_s_setting_is_refused_when_guards_are_off(tmp_path):
    with pytest.raises(rl.InputError, match=r"target_kl would have no effect, since algorithm\.guards is false"):
        train(small(Target, algorithm={"guards": False, "target_kl": 0.1}), tmp_path)


def test_a_run_that_can_only_skip_stops_with_the_cause_and_can_be_mended(tmp_path):
    with pytest.raises(rl.RunError, match=r"No update of the policy default could be applied.*not finite"):
        train(small(Target, algorithm=OVERFLOW, stop={"steps": 10_000}), tmp_path)
    ending = summary(tmp_path)
    assert (ending["status"], ending["steps"]) == ("failed", 128 + 25 * 64)
    assert [finding["code"] for finding in ending["findings"]] == ["non_finite"]
    mended = rl.Trainer.resume(tmp_path, {"algorithm.value_coef": 0.5, "stop.steps": ending["steps"] + 64}).run()
    assert mended["policies"]["default"]["updates"] == 8 + 4


def test_a_run_whose_every_reward_is_spoilt_stops(tmp_path):
    env_config = {"spoil": [0, "reward", "nan"], "every": 1}
    with pytest.raises(rl.RunError, match=r"No reward has been finite.*gave nan as the reward"):
        train(small(Target, env_config=env_config, collect_steps=1024, stop={"steps": 50_000}), tmp_path)


def test_a_blow_up_keeps_the_last_healthy_policy_and_the_batch(tmp_path):
    config = small(Target, env_config={"spoil": [43, 0, -7]}, algorithm={"extra_loss": root_of_the_first_component})
    with rl.Trainer(config, out=tmp_path) as trainer:
        trainer.train(), trainer.train()
        healthy = trainer.weights()
        trainer.run()
    kept = rl.load_policy(tmp_path / "blow-up" / "policy").state_dict()
    assert all(torch.equal(kept[name], tensor) for name, tensor in healthy.items())
    assert not all(torch.equal(kept[name], tensor) for name, tensor in trainer.weights().items())
    assert -7 in safetensors.numpy.load_file(tmp_path / "blow-up" / "batch.safetensors")["obs/obs"]
    assert "last healthy policy, of step 128" in events(tmp_path, "finding")[0]["message"]


def test_a_reward_scale_trains_as_scaled_rewards_would_and_values_keep_the_reward_s_units(tmp_path):
    scaled = train(small(Target, algorithm={"reward_scale": 4}), tmp_path / "scaled")
    paid = train(small(Target, env_config={"pay": 4}), tmp_path / "paid")
    assert scaled["policies"] == paid["policies"]
    assert 4 * scaled["return_mean"] == paid["return_mean"]
    values = [rl.load_policy(tmp_path / name).value(np.full(3, 0.4)) for name in ("scaled", "paid")]
    assert 4 * values[0] == values[1]
