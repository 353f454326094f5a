"""The keys of each algorithm and its networks, and the ratio of learning to data that they came to."""

from typing import Any, Literal, NamedTuple

from steadyrl.config.conversion import Count, Found, Fraction, Layers, Positive, Rate, Size
from steadyrl.core.errors import SettingError
from steadyrl.rllib.common import EnvInfo
from steadyrl.rllib.keys import Mapper

_FRAGMENT = ("rollout_fragment_length", "sample_batch_size")
_ITERATION = ("min_sample_timesteps_per_iteration", "min_sample_timesteps_per_reporting", "timesteps_per_iteration")
_TIMED_ITERATION = 10_000  # steps, in place of the 10 seconds of IMPALA and APPO
_NO_CAP = 1e9
_Activation = Literal["tanh", "relu", "elu", "swish", "silu", "linear"]
_FILTER = tuple[Size, Size | tuple[Size, Size], Size]


def _workers(mapper: Mapper, default: int) -> tuple[int, int]:
    """Returns the workers, and the envs of each."""
    workers = mapper.read(Count, default, "num_env_runners", "num_rollout_workers", "num_workers")
    each = mapper.read(Size, 1, "num_envs_per_env_runner", "num_envs_per_worker")
    mapper.put("resources.workers", workers.value, workers)
    mapper.put("num_envs", max(workers.value, 1) * each.value, workers, each, how="workers × envs of each")
    return workers.value, each.value


def _read_batch(mapper: Mapper, default: int) -> tuple[int, list[Found], str]:
    """The whole batch, the keys that make it, and how."""
    per_learner = ("train_batch_size_per_learner", "_train_batch_size_per_learner")
    batch = mapper.read(Size, default, *per_learner, "train_batch_size")
    learners = mapper.read(Count, 0, "num_learners")
    if batch.key and batch.key.endswith("per_learner") and learners.value > 1:
        return batch.value * learners.value, [batch, learners], "for all learners together"
    return batch.value, [batch], ""


def translate_ppo(mapper: Mapper, info: EnvInfo) -> int:
    """Returns the steps of one of RLlib's iterations."""
    _workers(mapper, 2)
    batch, origins, how = _read_batch(mapper, 4000)
    mapper.put("collect_steps", batch, *origins, how=how)
    mapper.put("report_every", batch)
    mapper.drop("collect_steps is shared out evenly among the envs", *_FRAGMENT)
    mapper.carry("algorithm.lr", Rate, 5e-5, "lr_schedule", "lr")
    mapper.carry("algorithm.grad_clip", Positive | None, None, "grad_clip", nullable=True)
    epochs = mapper.carry("algorithm.epochs", Size, 30, "num_epochs", "num_sgd_iter")
    minibatch = mapper.carry("algorithm.minibatch_size", Size, 128, "minibatch_size", "sgd_minibatch_size")
    mapper.carry("algorithm.clip", Positive, 0.3, "clip_param")
    mapper.carry("algorithm.value_coef", Positive, 1.0, "vf_loss_coeff")
    mapper.carry("algorithm.entropy_coef", Rate, 0.0, "entropy_coeff_schedule", "entropy_coeff")
    mapper.put("algorithm.target_kl", None)
    _advantages(mapper, info)
    _kl_penalty(mapper)
    _value_clip(mapper)
    _actor_critic_model(mapper, info, shared=False)
    mapper.notes.append(
        f"The ratio is {epochs} samples per step, in {epochs * -(-batch // minibatch):,} updates for every "
        f"{batch:,} steps. That does not depend on the number of workers, in RLlib or here."
    )
    return batch


def _advantages(mapper: Mapper, info: EnvInfo) -> None:
    gae = mapper.read(bool, True, "use_gae")
    if gae.value:
        mapper.carry("algorithm.gae_lambda", Fraction, 1.0, "lambda", "lambda_")
        mapper.record(gae.key, "not needed", "advantages are always GAE's")
    else:
        mapper.put("algorithm.gae_lambda", 1.0, gae, how="the same as no GAE")
        mapper.drop("use_gae is false", "lambda", "lambda_")
    _reward_clip(mapper, info)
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
        why = "it caps the value's squared error, so that a large error gives no gradient; here every error does"
        mapper.drop(why, "vf_clip_param")


def translate_v_trace(mapper: Mapper, info: EnvInfo) -> int:
    """IMPALA and APPO. Returns the steps of one of RLlib's iterations."""
    steps = _fragments(mapper)
    mapper.put("policy_lag", 1)
    mapper.carry("algorithm.lr", Rate, 5e-4, "lr_schedule", "lr")
    mapper.carry("algorithm.grad_clip", Positive | None, 40.0, "grad_clip", nullable=True)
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
    _reward_clip(mapper, info)
    _actor_critic_model(mapper, info, shared=True)

    least = mapper.read(Count, 0, *_ITERATION)
    iteration = steps * -(-(least.value or _TIMED_ITERATION) // steps)
    mapper.put("report_every", iteration, least, how="whole collections" * (iteration != least.value))
    mapper.notes.append(
        "RLlib acted with weights as old as the hardware made them. Here they are one collection of "
        f"{steps:,} steps old (policy_lag=1), with any number of workers."
    )
    if not least.value:
        mapper.notes.append(
            f"An iteration of RLlib's was timed. Where the file counts them, one is {iteration:,} steps."
        )
    return iteration


def _fragments(mapper: Mapper) -> int:
    """Returns the steps of a collection. One batch alone could leave many envs with too few steps for a trace."""
    _workers(mapper, 2)
    batch, origins, _ = _read_batch(mapper, 500)
    fragment = mapper.read(Size | Literal["auto"], 50, *_FRAGMENT)
    steps = batch if fragment.value == "auto" else batch * -(-fragment.value * mapper.config["num_envs"] // batch)
    mapper.put("collect_steps", steps, fragment, *origins, how="whole batches, and at least a fragment for each env")
    minibatch = mapper.read(Size | Literal["auto"], "auto", "minibatch_size", "_minibatch_size")
    if minibatch.value == "auto":
        mapper.put("algorithm.minibatch_size", batch, minibatch, *origins)
    else:
        mapper.put("algorithm.minibatch_size", minibatch.value, minibatch)
    return steps


def _v_trace(mapper: Mapper) -> None:
    used = mapper.read(bool, True, "vtrace")
    if used.value:
        mapper.record(used.key, "not needed", "it is always so")
    else:
        mapper.record(used.key, "unsupported", "for GAE in place of V-trace, use ppo with policy_lag: 1")
    mapper.drop("V-trace takes the place of GAE", "use_gae", "use_critic", "lambda", "lambda_")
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
    # The old API stack, whose spellings these are, has no circular buffer.
    is_old = mapper.has("num_sgd_iter", "num_workers", "num_rollout_workers", "sample_batch_size")
    circular = mapper.read(
        bool, not is_old or mapper.has("circular_buffer_iterations_per_batch"), "use_circular_buffer"
    )
    if circular.value:
        uses = mapper.read(Size, 2, "circular_buffer_iterations_per_batch")
        mapper.put("algorithm.epochs", epochs.value * uses.value, epochs, circular, uses, how="all uses of a batch")
    else:
        mapper.put("algorithm.epochs", epochs.value, epochs)
        mapper.drop("there is no circular buffer", "use_circular_buffer", "circular_buffer_iterations_per_batch")
    target = ("target_network_update_freq", "target_update_frequency", "tau", "circular_buffer_num_batches")
    mapper.drop("the target policy is the learner's at the start of each collection's epochs", *target)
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
        mapper.drop("opt_type is adam", "decay", "momentum", "epsilon")
        return
    mapper.put("algorithm.optimizer", "torch.optim:RMSprop", kind, how="which is not compiled")
    for ours, theirs, default in (("alpha", "decay", 0.99), ("momentum", "momentum", 0.0), ("eps", "epsilon", 0.1)):
        mapper.carry(f"algorithm.optimizer_config.{ours}", Positive, default, theirs)
    del mapper.config["algorithm.adam_epsilon"]
    mapper.defaults.pop("algorithm.adam_epsilon", None)
    mapper.drop("opt_type is rmsprop", "adam_epsilon")


class _Defaults(NamedTuple):
    workers: int
    fragment: int
    batch: int
    n_step: int
    capacity: int
    learning_starts: int
    sync: int
    tau: float
    grad_clip: float | None
    iteration: int


_DEFAULTS = {
    "dqn": _Defaults(0, 4, 32, 1, 50_000, 1000, 500, 1.0, 40.0, 1000),
    "apex": _Defaults(32, 50, 512, 3, 2_000_000, 50_000, 500_000, 1.0, 40.0, 25_000),
    "sac": _Defaults(0, 1, 256, 1, 1_000_000, 1500, 0, 0.005, None, 100),
}
_APEX_SAMPLES_PER_STEP = 3  # in the one run whose counts RLlib published: 6M samples in 2M steps of Pong
_OTHER_COUNTS = (1, 2, 4, 7, 16, 32)
_GRAD_CLIP = ("grad_clip", "grad_norm_clipping")
_REPLAY = "replay_buffer_config"
_STARTS = ("num_steps_sampled_before_learning_starts", f"{_REPLAY}.learning_starts", "learning_starts")


def translate_off_policy(mapper: Mapper, info: EnvInfo) -> int:
    """Returns the steps of one of RLlib's iterations."""
    defaults = _DEFAULTS[mapper.algorithm]
    (_sac if mapper.algorithm == "sac" else _dqn)(mapper, info)
    samples_per_step = _ratio(mapper, defaults)
    mapper.carry("algorithm.learning_starts", Count, defaults.learning_starts, *_STARTS)
    mapper.carry("algorithm.grad_clip", Positive | None, defaults.grad_clip, *_GRAD_CLIP, nullable=True)
    mapper.carry("algorithm.tau", Fraction, defaults.tau, "tau")
    sync = mapper.read(Count, defaults.sync, "target_network_update_freq")
    if mapper.algorithm == "apex":
        how = "Ape-X counted samples trained, and this is env steps"
        mapper.put("algorithm.target_sync_every", round(sync.value / samples_per_step), sync, how=how)
    else:
        mapper.put("algorithm.target_sync_every", sync.value, sync)
    _reward_clip(mapper, info)
    _replay(mapper, defaults)
    _exploration(mapper)
    iteration = mapper.read(Count, defaults.iteration, *_ITERATION)
    steps = max(iteration.value, mapper.config["collect_steps"])
    mapper.put("report_every", steps, iteration, how="at least an iteration" * (steps != iteration.value))
    return steps


def _ratio(mapper: Mapper, defaults: _Defaults) -> float:
    """Returns the samples trained per step."""
    workers, each = _workers(mapper, defaults.workers)
    n_step = mapper.carry("algorithm.n_step", Size, defaults.n_step, "n_step")
    fragment = mapper.read(Size | Literal["auto"], defaults.fragment, *_FRAGMENT)
    length = n_step if fragment.value == "auto" else max(fragment.value, n_step)
    mapper.put("collect_steps", length * mapper.config["num_envs"], fragment, how=f"{length} for each env")
    batch, origins, how = _read_batch(mapper, defaults.batch)
    mapper.put("algorithm.batch_size", batch, *origins, how=how)
    intensity = mapper.read(Positive, None, "training_intensity")

    def natural(count: int) -> float:
        return batch / (length * each * max(count, 1))

    def rounded(count: int) -> float:
        """Ray 2 takes whole numbers of updates a round, or of rounds an update, and counts one worker too many."""
        share = intensity.value / (batch / (length * each * (count + 1)))
        return natural(count) * (round(share) if share >= 1 else 1 / round(1 / share))

    if not intensity.value and mapper.algorithm == "apex":
        ratio: float = _APEX_SAMPLES_PER_STEP
        note = (
            "RLlib's Ape-X learned as fast as the hardware let it, so its ratio fell as workers were added, and this "
            f"file does not fix one (from Ray 2.1 it aimed at 1). "
            f"Its published Pong run trained {ratio} samples per step."
        )
    elif mapper.algorithm == "apex":
        ratio = intensity.value
        note = f"RLlib aimed at {_figure(ratio)} samples per step with any number of workers."
    else:
        really = rounded if intensity.value else natural
        ratio = intensity.value or natural(workers)
        others = ", ".join(f"{_figure(really(count))} at {count}" for count in _OTHER_COUNTS if count != workers)
        note = f"RLlib trained on {_figure(really(workers))} samples per step at {workers} workers"
        note += f", though training_intensity asks for {_figure(ratio)}" * (really(workers) != ratio)
        note += f". With other counts that moves: {others}."
    mapper.put("algorithm.updates_per_step", ratio / batch, intensity, how="divided by the batch size")
    mapper.defaults.pop("algorithm.updates_per_step", None)
    fixed = f"updates_per_step={ratio / batch:.4g} fixes it at {_figure(ratio)} samples per step"
    mapper.notes.insert(0, f"{note} Here {fixed}, for any workers and num_envs.")
    return ratio


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 10 else f"{number:.2g}"


def _replay(mapper: Mapper, defaults: _Defaults) -> None:
    mapper.carry("algorithm.replay.capacity", Size, defaults.capacity, f"{_REPLAY}.capacity", "buffer_size")
    is_old = mapper.has("buffer_size", "Q_model.hidden_layer_sizes", "learning_starts", "timesteps_per_iteration")
    kind = mapper.read(Any, None, f"{_REPLAY}.type")
    flag = mapper.read(bool, not (is_old and mapper.algorithm == "sac"), "prioritized_replay")
    prioritized = flag.value if flag.key or not kind.key else "prioritized" in str(kind.value).lower()
    mapper.put("algorithm.replay.prioritized", prioritized, flag if flag.key else kind)
    if flag.key:
        mapper.record(kind.key, "not needed", "prioritized_replay decides")
    nested = mapper.read(bool, prioritized, f"{_REPLAY}.prioritized_replay")
    mapper.record(nested.key, "not needed", "RLlib went by the buffer's type alone")
    if nested.value != prioritized or (kind.key and prioritized != ("prioritized" in str(kind.value).lower())):
        mapper.notes.append(
            "The flag prioritized_replay and the buffer's type disagree. "
            f"RLlib drew {'by priority' if prioritized else 'evenly'}, and so does this config. "
            f"For the other, set algorithm.replay.prioritized={str(not prioritized).lower()}."
        )
    alpha, beta, floor = (
        (f"{_REPLAY}.{name}", f"{_REPLAY}.prioritized_replay_{name}", f"prioritized_replay_{name}")
        for name in ("alpha", "beta", "eps")
    )
    final = "final_prioritized_replay_beta"
    length = ("prioritized_replay_beta_annealing_timesteps", "beta_annealing_fraction")
    if not prioritized:
        mapper.drop("replay is not prioritized", *alpha, *beta, *floor, final, *length)
        return
    mapper.carry("algorithm.replay.priority_exponent", Positive, 0.6, *alpha)
    mapper.carry("algorithm.replay.priority_floor", Positive, 1e-6, *floor)
    first = mapper.read(Fraction, 0.4, *beta)
    last = mapper.read(Fraction, first.value, final)
    if last.key:
        steps, origins = _span(mapper, *length, 0.2, 20_000)
        schedule = [[0, first.value], [steps, last.value]]
        mapper.put("algorithm.replay.importance_exponent", schedule, first, last, *origins, how="as a schedule")
    else:
        mapper.put("algorithm.replay.importance_exponent", first.value, first)
        mapper.drop("there is no final value to move to", final, *length)


def _span(mapper: Mapper, steps_key: str, share_key: str, share: float, steps: int) -> tuple[int, list[Found]]:
    """A schedule's length, which the oldest files give as a share of one total."""
    if mapper.has(steps_key) or not mapper.has(share_key, "schedule_max_timesteps"):
        found = mapper.read(Count, steps, steps_key)
        return max(1, found.value), [found]
    part, total = mapper.read(Positive, share, share_key), mapper.read(Count, 100_000, "schedule_max_timesteps")
    return max(1, round(part.value * total.value)), [part, total]


def _exploration(mapper: Mapper) -> None:
    usual = {"dqn": "EpsilonGreedy", "apex": "PerWorkerEpsilonGreedy", "sac": "StochasticSampling"}[mapper.algorithm]
    kind = mapper.read(Any, usual, "exploration_config.type")
    name = getattr(kind.value, "__name__", str(kind.value).rpartition(".")[2])
    if name not in (usual, "EpsilonGreedy"):
        other = " and then set algorithm.curiosity" if name == "Curiosity" else ", or noisy: true"
        remedy = f"Use {usual}" + other * (name == "Curiosity" or mapper.algorithm != "sac")
        raise SettingError(str(kind.key), f"is {name}, which steadyrl does not have. {remedy}.")
    start, end = "exploration_config.initial_epsilon", ("exploration_config.final_epsilon", "exploration_final_eps")
    length = "exploration_config.epsilon_timesteps"
    if name == "PerWorkerEpsilonGreedy":
        mapper.put("algorithm.epsilon", 0.4, kind, how="spread over the envs, where RLlib spread it over workers")
        mapper.drop("Ape-X's workers each kept a fixed epsilon", start, *end, length, "exploration_fraction")
    elif name == "StochasticSampling":
        mapper.put("algorithm.epsilon", 0.0, kind)
    elif mapper.has("epsilon") and not mapper.has(start, *end, length):
        mapper.carry("algorithm.epsilon", Rate, None, "epsilon")
    else:
        first, last = mapper.read(Fraction, 1.0, start), mapper.read(Fraction, 0.02, *end)
        steps, origins = _span(mapper, length, "exploration_fraction", 0.1, 10_000)
        schedule = [[0, first.value], [steps, last.value]]
        mapper.put("algorithm.epsilon", schedule, kind, first, last, *origins, how="as a schedule")
        if mapper.algorithm == "apex":
            mapper.put("algorithm.epsilon_spread", 0.0)


def _dqn(mapper: Mapper, info: EnvInfo) -> None:
    mapper.carry("algorithm.lr", Rate, 5e-4, "lr_schedule", "lr")
    mapper.carry("algorithm.double", bool, True, "double_q")
    mapper.carry("algorithm.dueling", bool, True, "dueling")
    atoms = mapper.read(Size, 1, "num_atoms")
    mapper.put("algorithm.distributional", atoms.value > 1, atoms)
    if atoms.value > 1:
        least, most = mapper.read(float, -10.0, "v_min"), mapper.read(float, 10.0, "v_max")
        mapper.put("algorithm.atoms", atoms.value, atoms)
        mapper.put("algorithm.support", [least.value, most.value], least, most)
        mapper.drop("a distribution is learned by cross-entropy", "td_error_loss_fn")
    else:
        loss = mapper.read(Literal["huber", "mse"], "huber", "td_error_loss_fn")
        mapper.put("algorithm.loss", "huber" if loss.value == "huber" else "squared", loss)
        mapper.drop("num_atoms is 1", "v_min", "v_max")
    if mapper.carry("algorithm.noisy", bool, False, "noisy"):
        mapper.carry("algorithm.noise_scale", Positive, 0.5, "sigma0")
        if atoms.value > 1 and mapper.algorithm == "dqn":
            mapper.put("algorithm.name", "rainbow")
            mapper.defaults.pop("algorithm.name")
            mapper.record("run", "changed", "algorithm.name=rainbow (DQN with num_atoms and noisy)")
    else:
        mapper.drop("noisy is false", "sigma0")
    _q_model(mapper, info)


def _sac(mapper: Mapper, info: EnvInfo) -> None:
    names = {"actor_lr": "actor", "critic_lr": "critic", "alpha_lr": "entropy"}
    rates = {ours: mapper.read(Rate, 3e-4, ours, f"optimization.{it}_learning_rate") for ours, it in names.items()}
    if len({rate.value for rate in rates.values()}) == 1:
        mapper.put("algorithm.lr", rates["actor_lr"].value, *rates.values())
    else:
        for ours, rate in rates.items():
            mapper.put(f"algorithm.{ours}", rate.value, rate)
    mapper.drop("RLlib's SAC ignores it, and has a rate for each network", "lr", "lr_schedule")
    mapper.carry("algorithm.initial_alpha", Positive, 1.0, "initial_alpha")
    mapper.carry("algorithm.twin_critics", bool, True, "twin_q")
    entropy = mapper.read(float | Literal["auto"], "auto", "target_entropy")
    if entropy.value != "auto":
        mapper.put("algorithm.target_entropy", entropy.value, entropy)
    elif info.continuous is False:
        mapper.put("algorithm.target_entropy_share", 0.98, entropy, how="of a random action's entropy")
        mapper.notes.append("A target of 98% of the greatest entropy keeps a policy nearly random. Our default is 0.3.")
    else:
        mapper.put("algorithm.target_entropy", None, entropy, how="-1 for each continuous component")
    if info.continuous:
        mapper.put("algorithm.noise_exponent", 0.0)
    _sac_model(mapper, info)


def _reward_clip(mapper: Mapper, info: EnvInfo) -> None:
    found = mapper.read(Literal[True, False] | Positive, info.atari, "clip_rewards")
    mapper.put("algorithm.reward_clip", float(found.value) or None, found)


def _model_keys(name: str) -> tuple[str, ...]:
    """On the old stack and on the new."""
    return f"_model_config.{name}", f"model_config.{name}", f"model.{name}"


def translate_observations(mapper: Mapper) -> None:
    kinds = Literal["NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"]
    found = mapper.read(kinds, "NoFilter", "observation_filter")
    normalizes = found.value != "NoFilter"
    mapper.put("observations.normalize", normalizes, found, how="also clipped to ±10" * normalizes)
    mapper.put("model.layer_norm", False)


def _actor_critic_model(mapper: Mapper, info: EnvInfo, *, shared: bool) -> None:
    _body(mapper, info)
    mapper.carry("model.shared", bool, shared, "vf_share_layers", *_model_keys("vf_share_layers"))
    free = mapper.read(bool, False, *_model_keys("free_log_std"))
    if info.continuous or (info.continuous is None and free.value):
        mapper.put("model.std", "free" if free.value else "state", free)
        mapper.put("model.initial_log_std", 0.0)
    else:
        mapper.record(free.key, "not needed", "only continuous actions have a standard deviation")
    lstm = mapper.read(bool, False, *_model_keys("use_lstm"))
    if lstm.value:
        mapper.put("model.memory", "lstm", lstm)
        mapper.carry("model.memory_size", Size, 256, *_model_keys("lstm_cell_size"))
        longest = mapper.read(Size, 20, *_model_keys("max_seq_len"))
        minibatch = mapper.config["algorithm.minibatch_size"]
        length = next(it for it in range(min(longest.value, 1024), 0, -1) if minibatch % it == 0)
        how = "it must divide the minibatch" * (length != longest.value)
        mapper.put("model.sequence_length", length, longest, how=how)


def _q_model(mapper: Mapper, info: EnvInfo) -> None:
    activation = _body(mapper, info)
    heads = mapper.read(Layers, [256], "hiddens")
    mapper.put("model.head_hidden", heads.value, heads)
    if heads.value and activation != "relu":
        mapper.notes.append(f"The layers of head_hidden use {activation} like the rest, where RLlib's used relu.")


def _sac_model(mapper: Mapper, info: EnvInfo) -> None:
    networks = {"": ("policy_model_config", "policy_model"), "critic_": ("q_model_config", "Q_model")}
    for prefix, sections in networks.items():
        layers = (f"{section}.{key}" for section in sections for key in ("fcnet_hiddens", "hidden_layer_sizes"))
        mapper.carry(f"model.{prefix}hidden", Layers, [256, 256], *layers)
        kinds = (f"{section}.{key}" for section in sections for key in ("fcnet_activation", "hidden_activation"))
        _activation(mapper, f"model.{prefix}activation", "relu", *kinds)
    unread = (*_model_keys("fcnet_hiddens"), *_model_keys("fcnet_activation"))
    mapper.drop("RLlib's SAC takes its layers from policy_model_config and q_model_config", *unread)
    if info.images:
        _convolutions(mapper)
    if info.continuous:
        mapper.put("model.std", "state")
        mapper.put("model.log_std_bounds", [-20.0, 2.0])


def _body(mapper: Mapper, info: EnvInfo) -> str:
    after = mapper.read(Layers, [], "model.post_fcnet_hiddens", "_model_config.head_fcnet_hiddens")
    if info.images:
        layers = _convolutions(mapper)
        mapper.drop("RLlib ignores it for images", *_model_keys("fcnet_hiddens"), *_model_keys("fcnet_activation"))
    else:
        layers = mapper.read(Layers, [256, 256], *_model_keys("fcnet_hiddens"))
    mapper.put("model.hidden", layers.value + after.value, layers, after, how="joined" * bool(after.value))
    name, default = ("conv_activation", "relu") if info.images else ("fcnet_activation", "tanh")
    return _activation(mapper, "model.activation", default, *_model_keys(name))


def _activation(mapper: Mapper, target: str, default: str, *names: str) -> Any:
    found = mapper.read(_Activation | None, default, *names, nullable=True)
    mapper.put(target, {None: "linear", "swish": "silu"}.get(found.value, found.value), found)
    return mapper.config[target]


def _convolutions(mapper: Mapper) -> Found:
    """RLlib's last filter covers all that is left of the image, so it is a dense layer. Returns that."""
    first = [16, 8, 4] if mapper.config.get("env_config.frame_size", 0) >= 64 else [16, 4, 2]
    found = mapper.read(list[_FILTER], [first, [32, 4, 2], [256, 11, 1]], *_model_keys("conv_filters"))
    filters = [[width, max(size) if isinstance(size, tuple) else size, stride] for width, size, stride in found.value]
    is_dense = len(filters) > 1 and found.key not in _model_keys("conv_filters")[:2]
    mapper.put("model.conv", filters[:-1] if is_dense else filters, found, how="square and unpadded")
    return Found([filters[-1][0]] if is_dense else [], found.key)
