"""PPO's keys."""

from typing import Literal

from steadyrl.rllib.envs import Task
from steadyrl.rllib.ledger import Count, Found, Ledger, Positive, Rate, Share, Size
from steadyrl.rllib.models import ppo_model

FRAGMENT = ("rollout_fragment_length", "sample_batch_size")


def translate_workers(ledger: Ledger, default: int) -> tuple[int, int]:
    """Returns the workers, and the envs of each."""
    workers = ledger.read(Count, default, "num_env_runners", "num_rollout_workers", "num_workers")
    each = ledger.read(Size, 1, "num_envs_per_env_runner", "num_envs_per_worker")
    ledger.put("resources.workers", workers.value, workers)
    ledger.put("num_envs", max(workers.value, 1) * each.value, workers, each, how="workers × envs of each")
    return workers.value, each.value


def read_batch(ledger: Ledger, default: int) -> tuple[int, list[Found], str]:
    """The whole batch, the keys that make it, and how."""
    per_learner = ("train_batch_size_per_learner", "_train_batch_size_per_learner")
    batch = ledger.read(Size, default, *per_learner, "train_batch_size")
    learners = ledger.read(Count, 0, "num_learners")
    if batch.key and batch.key.endswith("per_learner") and learners.value > 1:
        return batch.value * learners.value, [batch, learners], "for all learners together"
    return batch.value, [batch], ""


def translate_ppo(ledger: Ledger, task: Task) -> int:
    """Returns the steps of one of RLlib's iterations."""
    translate_workers(ledger, 2)
    batch, origins, how = read_batch(ledger, 4000)
    ledger.put("collect_steps", batch, *origins, how=how)
    ledger.put("report_every", batch)
    ledger.drop("collect_steps is shared out evenly among the envs", *FRAGMENT)
    ledger.carry("algorithm.lr", Rate, 5e-5, "lr_schedule", "lr")
    ledger.carry("algorithm.grad_clip", Positive | None, None, "grad_clip", nullable=True)
    epochs = ledger.carry("algorithm.epochs", Size, 30, "num_epochs", "num_sgd_iter")
    minibatch = ledger.carry("algorithm.minibatch_size", Size, 128, "minibatch_size", "sgd_minibatch_size")
    ledger.carry("algorithm.clip", Positive, 0.3, "clip_param")
    ledger.carry("algorithm.value_coef", Positive, 1.0, "vf_loss_coeff")
    ledger.carry("algorithm.entropy_coef", Rate, 0.0, "entropy_coeff_schedule", "entropy_coeff")
    ledger.put("algorithm.target_kl", None)
    _advantages(ledger, task)
    _kl_penalty(ledger)
    _value_clip(ledger)
    ppo_model(ledger, task)
    ledger.notes.append(
        f"The ratio is {epochs} samples per step, in {epochs * -(-batch // minibatch):,} updates for every "
        f"{batch:,} steps. That does not depend on the number of workers, in RLlib or here."
    )
    return batch


def read_reward_clip(ledger: Ledger, task: Task) -> Found:
    found = ledger.read(Literal[True, False] | Positive, task.atari, "clip_rewards")
    return Found(float(found.value) or None, found.key)


def _advantages(ledger: Ledger, task: Task) -> None:
    gae = ledger.read(bool, True, "use_gae")
    if gae.value:
        ledger.carry("algorithm.gae_lambda", Share, 1.0, "lambda", "lambda_")
        ledger.settle(gae.key, "not needed", "advantages are always GAE's")
    else:
        ledger.put("algorithm.gae_lambda", 1.0, gae, how="the same as no GAE")
        ledger.drop("use_gae is false", "lambda", "lambda_")
    clip = read_reward_clip(ledger, task)
    ledger.put("algorithm.reward_clip", clip.value, clip)
    ledger.put("algorithm.normalize_returns", False)


def _kl_penalty(ledger: Ledger) -> None:
    used = ledger.read(bool, True, "use_kl_loss")
    if used.value:
        ledger.settle(used.key, "not needed", "algorithm.kl_penalty says so")
        weight = ledger.carry("algorithm.kl_penalty", Positive, 0.2, "kl_coeff")
    else:
        ledger.put("algorithm.kl_penalty", weight := 0.0, used)
        ledger.drop("use_kl_loss is false", "kl_coeff")
    if weight:
        ledger.carry("algorithm.kl_penalty_target", Positive, 0.01, "kl_target")
    else:
        ledger.drop("there is no KL penalty", "kl_target")


def _value_clip(ledger: Ledger) -> None:
    """The key changed its meaning between Ray 1.6 and 1.13, and these spellings are from before."""
    if ledger.has("sample_batch_size", "use_pytorch"):
        ledger.carry("algorithm.value_clip", Positive, 10.0, "vf_clip_param")
    else:
        why = "it caps the value's squared error, so that a large error gives no gradient; here every error does"
        ledger.drop(why, "vf_clip_param")
