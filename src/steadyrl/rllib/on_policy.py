"""The keys of PPO, APPO and IMPALA."""

from typing import Any, Literal

from steadyrl.config.conversion import Count, Found, Fraction, Positive, Rate, Size
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.models import actor_critic_model
from steadyrl.rllib.resources import (
    FRAGMENT,
    ITERATION,
    learners_of,
    read_batch,
    translate_gradient_clip,
    translate_runners,
)

_TIMED_ITERATION = 10_000  # steps, in place of the 10 seconds of IMPALA and APPO
_NO_CAP = 1e9


def translate_ppo(mapper: Mapper, info: EnvInfo) -> int:
    """Returns the steps of one of RLlib's iterations."""
    translate_runners(mapper, 2)
    batch, origins, how = read_batch(mapper, 4000)
    mapper.put("collect_steps", batch, *origins, how=how)
    mapper.put("report_every", batch)
    mapper.drop("collect_steps is shared out evenly among the envs", *FRAGMENT)
    mapper.carry("algorithm.lr", Rate, 5e-5, "lr_schedule", "lr")
    translate_gradient_clip(mapper, None)
    epochs = mapper.carry("algorithm.epochs", Size, 30, "num_epochs", "num_sgd_iter")
    minibatch = _minibatch(mapper, 128, batch)
    mapper.carry("algorithm.clip", Positive, 0.3, "clip_param")
    mapper.carry("algorithm.value_coef", Positive, 1.0, "vf_loss_coeff")
    mapper.carry("algorithm.entropy_coef", Rate, 0.0, "entropy_coeff_schedule", "entropy_coeff")
    mapper.put("algorithm.target_kl", None)
    _advantages(mapper)
    _kl_penalty(mapper)
    _value_clip(mapper)
    actor_critic_model(mapper, info, shared=False)
    mapper.note(
        f"The ratio is {epochs} samples per step, in {epochs * -(-batch // minibatch):,} updates for every "
        f"{batch:,} steps. That does not depend on the number of workers, in RLlib or here."
    )
    return batch


def _minibatch(mapper: Mapper, default: int | None, batch: int, *origins: Found) -> int:
    """Each learner has minibatches of its own. A null is the whole batch."""
    names = ("minibatch_size", "sgd_minibatch_size")
    found, learners = mapper.read(Size | Literal["auto"] | None, default, *names, nullable=True), learners_of(mapper)
    if found.value in (None, "auto"):
        mapper.put("algorithm.minibatch_size", batch, found, *origins)
    else:
        how = "for all learners together" * (learners.value > 1)
        mapper.put("algorithm.minibatch_size", found.value * learners.value, found, how=how)
    return mapper.config["algorithm.minibatch_size"]


def _advantages(mapper: Mapper) -> None:
    gae = mapper.read(bool, True, "use_gae")
    if gae.value:
        mapper.carry("algorithm.gae_lambda", Fraction, 1.0, "lambda")
        mapper.record(gae.key, "not needed", "advantages are always GAE's")
    else:
        mapper.put("algorithm.gae_lambda", 1.0, gae, how="the same as no GAE")
        mapper.drop("use_gae is false", "lambda")
    mapper.put("algorithm.advantage_floor", 0.0)
    mapper.put("algorithm.normalize_returns", False)


def _kl_penalty(mapper: Mapper) -> None:
    used = mapper.read(bool, True, "use_kl_loss")
    if used.value:
        mapper.record(used.key, "not needed", "algorithm.kl_penalty says so")
        weight = mapper.carry("algorithm.kl_penalty", Positive, 0.2, "kl_coeff")
    else:
        mapper.put("algorithm.kl_penalty", weight := 0.0, used)
        mapper.drop("use_kl_loss is false", "kl_coeff")
    if weight:
        mapper.carry("algorithm.kl_penalty_target", Positive, 0.01, "kl_target")
    else:
        mapper.drop("there is no KL penalty", "kl_target")


def _value_clip(mapper: Mapper) -> None:
    """The key changed its meaning between Ray 1.6 and 1.13, and these spellings are from before."""
    if mapper.has("sample_batch_size", "use_pytorch"):
        mapper.carry("algorithm.value_clip", Positive, 10.0, "vf_clip_param")
    else:
        cap = mapper.read(Any, 10.0, "vf_clip_param")
        if str(cap.value).lower().lstrip(".") in ("inf", "infinity"):
            mapper.put("algorithm.value_loss_clip", None, cap)
        else:
            mapper.carry("algorithm.value_loss_clip", Positive, 10.0, "vf_clip_param")


def translate_v_trace(mapper: Mapper, info: EnvInfo) -> int:
    """IMPALA and APPO. Returns the steps of one of RLlib's iterations."""
    steps = _fragments(mapper)
    mapper.put("policy_lag", 1)
    mapper.carry("algorithm.lr", Rate, 5e-4, "lr_schedule", "lr")
    translate_gradient_clip(mapper, 40.0)
    mapper.carry("algorithm.entropy_coef", Rate, 0.01, "entropy_coeff_schedule", "entropy_coeff")
    weight = mapper.read(Positive, 0.5, "vf_loss_coeff")
    mapper.put("algorithm.value_coef", weight.value / 2, weight, how="RLlib halves the squared error")
    epochs = mapper.read(Size, 1, "num_epochs", "num_sgd_iter")
    if mapper.algorithm == "appo":
        _appo(mapper, epochs)
    else:
        mapper.put("algorithm.epochs", epochs.value, epochs)
    _v_trace(mapper)
    _rmsprop(mapper)
    actor_critic_model(mapper, info, shared=not (mapper.is_new and mapper.algorithm == "appo"))

    least = mapper.read(Count, 0, *ITERATION)
    iteration = steps * -(-(least.value or _TIMED_ITERATION) // steps)
    mapper.put("report_every", iteration, least, how="whole collections" * (iteration != least.value))
    mapper.note(
        "RLlib acted with weights as old as the hardware made them. Here they are one collection of "
        f"{steps:,} steps old (policy_lag=1), with any number of workers."
    )
    if not least.value:
        mapper.note(f"An iteration of RLlib's was timed. Where the file counts them, one is {iteration:,} steps.")
    return iteration


def _fragments(mapper: Mapper) -> int:
    """Returns the steps of a collection. One batch alone could leave many envs with too few steps for a trace."""
    translate_runners(mapper, 2)
    batch, origins, _ = read_batch(mapper, 500)
    fragment = mapper.read(Size | Literal["auto"], 50, *FRAGMENT)
    steps = batch if fragment.value == "auto" else batch * -(-fragment.value * mapper.config["num_envs"] // batch)
    mapper.put("collect_steps", steps, fragment, *origins, how="whole batches, and at least a fragment for each env")
    _minibatch(mapper, None, batch, *origins)
    return steps


def _v_trace(mapper: Mapper) -> None:
    used = mapper.read(bool, True, "vtrace")
    if used.value:
        mapper.record(used.key, "not needed", "it is always so")
    else:
        mapper.record(used.key, "unsupported", "for GAE in place of V-trace, use ppo with policy_lag: 1")
    mapper.drop("V-trace takes the place of GAE", "use_gae", "use_critic", "lambda")
    mapper.drop("every step is learned from, and the next observation bootstraps", "vtrace_drop_last_ts")
    cap, gradients_cap = (
        mapper.read(Positive | None, 1.0, f"vtrace_clip_{name}_threshold", nullable=True) for name in ("rho", "pg_rho")
    )
    is_off = cap.value is None
    mapper.put("algorithm.rho_clip", _NO_CAP if is_off else cap.value, cap, how="as good as no cap" * is_off)
    if gradients_cap.value == cap.value:
        mapper.record(gradients_cap.key, "not needed", "algorithm.rho_clip caps both")
    else:
        remedy = "one cap serves the value and the policy; give vtrace_clip_rho_threshold and its pg twin one value"
        mapper.record(gradients_cap.key or cap.key, "unsupported", remedy)
    mapper.put("algorithm.trace_lambda", 1.0)
    mapper.put("algorithm.normalize_advantages", False)
    mapper.put("algorithm.normalize_returns", False)


def _appo(mapper: Mapper, epochs: Found) -> None:
    mapper.carry("algorithm.clip", Positive, 0.4, "clip_param")
    mapper.put("algorithm.target_kl", None)
    circular = mapper.read(bool, mapper.is_new, "use_circular_buffer")
    if circular.value:
        uses = mapper.read(Size, 2, "circular_buffer_iterations_per_batch")
        mapper.put("algorithm.epochs", epochs.value * uses.value, epochs, circular, uses, how="all uses of a batch")
    else:
        mapper.put("algorithm.epochs", epochs.value, epochs)
        mapper.drop("there is no circular buffer", "use_circular_buffer", "circular_buffer_iterations_per_batch")
    target = ("target_network_update_freq", "target_update_frequency", "tau", "circular_buffer_num_batches")
    mapper.drop(why := "the target policy is the learner's at the start of each collection's epochs", *target)
    mapper.note(f"RLlib moves its target policy every so many batches. Here {why}.")
    mapper.drop("RLlib ignores it, and uses 2 as we do", "target_worker_clipping")
    penalty = mapper.read(bool, False, "use_kl_loss")
    if penalty.value:
        mapper.record(
            penalty.key, "unsupported", "for a KL penalty, use ppo with policy_lag: 1 and algorithm.kl_penalty"
        )
    mapper.drop("there is no KL penalty", "kl_coeff", "kl_target", *["use_kl_loss"] * (not penalty.value))


def _rmsprop(mapper: Mapper) -> None:
    kind = mapper.read(Literal["adam", "rmsprop"], "adam", "opt_type")
    if kind.value == "adam":
        mapper.put("algorithm.optimizer", "adam", kind)
        mapper.drop("the optimiser is Adam", "decay", "momentum", "epsilon")
        return
    mapper.put("algorithm.optimizer", "torch.optim:RMSprop", kind, how="which is not compiled")
    for ours, theirs, default in (("alpha", "decay", 0.99), ("momentum", "momentum", 0.0), ("eps", "epsilon", 0.1)):
        mapper.carry(f"algorithm.optimizer_config.{ours}", Positive, default, theirs)
    mapper.remove("algorithm.adam_epsilon", "opt_type is rmsprop")
