"""The keys of DQN, Ape-X, SAC, TD3 and DDPG, and the ratio of learning to data that they came to."""

import math
import re
from typing import Any, Literal, NamedTuple

from steadyrl.config.conversion import Count, Found, Fraction, Positive, Rate, Size
from steadyrl.core.errors import SettingError
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.models import deterministic_model, q_model, sac_model
from steadyrl.rllib.plain import name_of
from steadyrl.rllib.resources import FRAGMENT, ITERATION, read_batch, translate_gradient_clip, translate_runners


class _Defaults(NamedTuple):
    workers: int
    fragment: int  # before Ray 2.2, and always for Ape-X. Since then it is n_step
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
    "td3": _Defaults(0, 1, 100, 1, 1_000_000, 10_000, 0, 0.005, None, 1000),
    "ddpg": _Defaults(0, 1, 256, 1, 50_000, 1500, 0, 0.002, None, 1000),
}
_APEX_SAMPLES_PER_STEP = 3  # in the one run whose counts RLlib published: 6M samples in 2M steps of Pong
_OTHER_COUNTS = (1, 2, 4, 7, 16, 32)
_EARLY_SPELLINGS = (  # gone by Ray 2.2
    *("buffer_size", "learning_starts", "timesteps_per_iteration", "Q_model.hidden_layer_sizes", "sample_batch_size"),
    *("schedule_max_timesteps", "prioritized_replay", "use_pytorch"),
)
_REPLAY = "replay_buffer_config"
_BUFFERS = re.compile("(MultiAgent)?(Prioritized)?(Episode)?ReplayBuffer")
_STARTS = ("num_steps_sampled_before_learning_starts", f"{_REPLAY}.learning_starts", "learning_starts")


def translate_off_policy(mapper: Mapper, info: EnvInfo) -> int:
    """Returns the steps of one of RLlib's iterations."""
    defaults = _DEFAULTS[mapper.algorithm]
    {"sac": _sac, "td3": _td3, "ddpg": _td3}.get(mapper.algorithm, _dqn)(mapper, info)
    samples_per_step = _ratio(mapper, defaults)
    starts = mapper.carry("algorithm.learning_starts", Count, defaults.learning_starts, *_STARTS)
    translate_gradient_clip(mapper, defaults.grad_clip)
    mapper.carry("algorithm.tau", Fraction, defaults.tau, "tau")
    sync = mapper.read(Count, defaults.sync, "target_network_update_freq")
    if mapper.algorithm == "apex":
        how = "Ape-X counted samples trained, and this is env steps"
        mapper.put("algorithm.target_sync_every", round(sync.value / samples_per_step), sync, how=how)
    elif mapper.algorithm in ("td3", "ddpg"):
        mapper.record(sync.key, "changed" if sync.value > 1 else "not needed", "the targets move with the actor")
    else:
        mapper.put("algorithm.target_sync_every", sync.value, sync)
    _replay(mapper, defaults)
    if mapper.algorithm in ("td3", "ddpg"):
        _action_noise(mapper, starts)
    else:
        _exploration(mapper)
        if starts:
            mapper.note(
                f"Actions are random until learning starts, at step {starts:,}. RLlib explored as it did later."
            )
    if mapper.has("min_time_s_per_iteration") or mapper.algorithm == "sac":
        mapper.note("An iteration of RLlib's also had a least time. Here it is only a count of steps.")
    iteration = mapper.read(Count, defaults.iteration, *ITERATION)
    steps = max(iteration.value, mapper.config["collect_steps"])
    mapper.put("report_every", steps, iteration, how="at least an iteration" * (steps != iteration.value))
    return steps


def _ratio(mapper: Mapper, defaults: _Defaults) -> float:
    """Returns the samples trained per step."""
    workers, each = translate_runners(mapper, defaults.workers)
    n_step = _n_step(mapper, defaults.n_step)
    is_fixed = mapper.algorithm == "apex" or mapper.has(*_EARLY_SPELLINGS, f"{_REPLAY}.learning_starts")
    fragment = mapper.read(Size | Literal["auto"], defaults.fragment if is_fixed else "auto", *FRAGMENT)
    length = n_step if fragment.value == "auto" else max(fragment.value, n_step)
    mapper.put("collect_steps", length * mapper.config["num_envs"], fragment, how=f"{length} for each env")
    batch, origins, how = read_batch(mapper, defaults.batch)
    sequence = mapper.config.get("model.sequence_length", 1)
    mapper.put("algorithm.batch_size", batch * sequence, *origins, how="RLlib counts sequences" * (sequence > 1) or how)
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


def _n_step(mapper: Mapper, default: int) -> int:
    """Returns the longest."""
    found = mapper.read(Size | tuple[Size, Size], default, "n_step")
    least, most = found.value if isinstance(found.value, tuple) else (found.value, found.value)
    how = "the middle of the range, from which RLlib drew for each sample" * (least != most)
    mapper.put("algorithm.n_step", (least + most + 1) // 2, found, how=how)
    return most


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 10 else f"{number:.2g}"


def _replay(mapper: Mapper, defaults: _Defaults) -> None:
    mapper.carry("algorithm.replay.capacity", Size, defaults.capacity, f"{_REPLAY}.capacity", "buffer_size")
    is_even = mapper.algorithm == "td3" or (mapper.algorithm == "sac" and mapper.has(*_EARLY_SPELLINGS))
    kind = mapper.read(Any, None, f"{_REPLAY}.type")
    flag = mapper.read(bool, not is_even, "prioritized_replay")
    prioritized = flag.value if flag.key or not kind.key else "prioritized" in str(kind.value).lower()
    mapper.put("algorithm.replay.prioritized", prioritized, flag if flag.key else kind)
    if flag.key:
        mapper.record(kind.key, "not needed", "prioritized_replay decides")
    elif kind.key and not _BUFFERS.fullmatch(name_of(kind.value)):
        mapper.record(
            kind.key, "unsupported", "the replay buffer keeps the latest steps, and draws evenly or by priority"
        )
    for name in ("storage_unit", "replay_burn_in", "zero_init_states", "replay_zero_init_states"):
        unit = mapper.read(Any, None, f"{_REPLAY}.{name}")
        if "model.memory" in mapper.config or unit.value in ("sequences", "episodes", "fragments"):
            mapper.record(unit.key, "changed", "the buffer holds steps, from which only a model.memory draws sequences")
        else:
            mapper.record(unit.key, "not needed", "the buffer holds steps, and there is no LSTM")
    nested = mapper.read(bool, prioritized, f"{_REPLAY}.prioritized_replay")
    mapper.record(nested.key, "not needed", "RLlib went by the buffer's type alone")
    if nested.value != prioritized or (kind.key and prioritized != ("prioritized" in str(kind.value).lower())):
        mapper.note(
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
    if mapper.is_new:
        mapper.carry(
            "algorithm.epsilon",
            Rate,
            [[0, 1.0], [10_000, 0.05]] if mapper.algorithm == "dqn" else 0.0,
            *_own("epsilon"),
        )
        return
    usual = {"dqn": "EpsilonGreedy", "apex": "PerWorkerEpsilonGreedy", "sac": "StochasticSampling"}[mapper.algorithm]
    kind = mapper.read(Any, usual, "exploration_config.type")
    name = name_of(kind.value)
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
    else:
        first, last = mapper.read(Fraction, 1.0, start), mapper.read(Fraction, 0.02, *end)
        steps, origins = _span(mapper, length, "exploration_fraction", 0.1, 10_000)
        schedule = [[0, first.value], [steps, last.value]]
        mapper.put("algorithm.epsilon", schedule, kind, first, last, *origins, how="as a schedule")
        if mapper.algorithm == "apex":
            mapper.put("algorithm.epsilon_spread", 0.0)


def _own(name: str) -> tuple[str, ...]:
    """On the new stack, the module gets some of the algorithm's keys through its model config, which wins."""
    return f"model_config.{name}", name


def _dqn(mapper: Mapper, info: EnvInfo) -> None:
    mapper.carry("algorithm.lr", Rate, 5e-4, "lr_schedule", "lr")
    mapper.carry("algorithm.double", bool, True, *_own("double_q"))
    mapper.carry("algorithm.dueling", bool, True, *_own("dueling"))
    atoms = mapper.read(Size, 1, *_own("num_atoms"))
    mapper.put("algorithm.distributional", atoms.value > 1, atoms)
    if atoms.value > 1:
        least, most = mapper.read(float, -10.0, *_own("v_min")), mapper.read(float, 10.0, *_own("v_max"))
        mapper.put("algorithm.atoms", atoms.value, atoms)
        mapper.put("algorithm.support", [least.value, most.value], least, most)
        if mapper.is_new and mapper.config["algorithm.dueling"]:
            mapper.note("RLlib's value stream gives one number for all atoms. Here it gives one for each.")
        mapper.drop("a distribution is learned by cross-entropy", "td_error_loss_fn")
    else:
        loss = mapper.read(Literal["huber", "mse"], "huber", "td_error_loss_fn")
        mapper.put("algorithm.loss", "huber" if loss.value == "huber" else "squared", loss)
        mapper.drop("num_atoms is 1", "v_min", "v_max")
    if mapper.carry("algorithm.noisy", bool, False, "noisy"):
        mapper.carry("algorithm.noise_scale", Positive, 0.5, "sigma0")
        if atoms.value > 1 and mapper.algorithm == "dqn":
            mapper.rename("rainbow")
    else:
        mapper.drop("noisy is false", "sigma0")
    q_model(mapper, info)


def _sac(mapper: Mapper, info: EnvInfo) -> None:
    names = {"actor_lr": "actor", "critic_lr": "critic", "alpha_lr": "entropy"}
    usual = {"actor_lr": 3e-5} if mapper.is_new else {}
    rates = {
        ours: mapper.read(Rate, usual.get(ours, 3e-4), ours, f"optimization.{it}_learning_rate")
        for ours, it in names.items()
    }
    if len({rate.value for rate in rates.values()}) == 1:
        mapper.put("algorithm.lr", rates["actor_lr"].value, *rates.values())
    else:
        for ours, rate in rates.items():
            mapper.put(f"algorithm.{ours}", rate.value, rate)
    mapper.drop("RLlib's SAC ignores it, and has a rate for each network", "lr", "lr_schedule")
    mapper.carry("algorithm.initial_alpha", Positive, 1.0, "initial_alpha")
    mapper.carry("algorithm.twin_critics", bool, True, *_own("twin_q"))
    entropy = mapper.read(float | Literal["auto"], "auto", "target_entropy")
    if entropy.value != "auto":
        mapper.put("algorithm.target_entropy", entropy.value, entropy)
    elif info.continuous is False and mapper.is_new:
        mapper.put("algorithm.target_entropy", -1.0, entropy, how="as RLlib has it for a discrete action too")
        mapper.note("No discrete policy has an entropy of -1, so the temperature only falls, as it does in RLlib.")
    elif info.continuous is False:
        mapper.put("algorithm.target_entropy_share", 0.98, entropy, how="of a random action's entropy")
        mapper.note("A target of 98% of the greatest entropy keeps a policy nearly random. Our default is 0.3.")
    else:
        mapper.put("algorithm.target_entropy", None, entropy, how="-1 for each continuous component")
    if info.continuous:
        mapper.put("algorithm.noise_exponent", 0.0)
    sac_model(mapper, info)
    mapper.note("RLlib's SAC trains its critics by Huber's loss, and ours by the squared error.")


def _td3(mapper: Mapper, info: EnvInfo) -> None:
    """DDPG is TD3 with other defaults."""
    is_td3 = mapper.algorithm == "td3"
    mapper.rename("td3")
    for name in ("actor_lr", "critic_lr"):
        mapper.carry(f"algorithm.{name}", Rate, 1e-3, name)
    mapper.drop("RLlib ignores it, and has a rate for each network", "lr", "lr_schedule")
    mapper.carry("algorithm.twin_critics", bool, is_td3, "twin_q")
    if mapper.carry("algorithm.policy_delay", Size, 1 + is_td3, "policy_delay") > 1:
        mapper.note("RLlib moved the targets at every update. Here they move with the actor, as in the paper.")
    smooths = mapper.read(bool, is_td3, "smooth_target_policy")
    if smooths.value:
        mapper.record(smooths.key, "not needed", "algorithm.target_noise says so")
        mapper.carry("algorithm.target_noise", Positive, 0.2, "target_noise")
        mapper.carry("algorithm.target_noise_clip", Positive, 0.5, "target_noise_clip")
    else:
        mapper.put("algorithm.target_noise", 0.0, smooths)
        mapper.drop("smooth_target_policy is false", "target_noise", "target_noise_clip")
    mapper.carry("algorithm.weight_decay", Positive, 0.0 if is_td3 else 1e-6, "l2_reg")
    huber = mapper.read(bool, False, "use_huber")
    mapper.record(huber.key, "changed" if huber.value else "not needed", "the critics learn by the squared error")
    mapper.drop("the critics learn by the squared error", "huber_threshold")
    deterministic_model(mapper)


def _action_noise(mapper: Mapper, learning_starts: int) -> None:
    section = "exploration_config"
    is_td3 = mapper.algorithm == "td3"
    kind = mapper.read(Any, "GaussianNoise" if is_td3 else "OrnsteinUhlenbeckNoise", f"{section}.type")
    random = mapper.read(Count, 10_000 if is_td3 else 1000, f"{section}.random_timesteps", "pure_exploration_steps")
    if name_of(kind.value) == "GaussianNoise":
        origins = [mapper.read(Positive, 0.1, f"{section}.stddev")]
        size, how = origins[0].value, ""
    elif name_of(kind.value) == "OrnsteinUhlenbeckNoise":
        usual = {"ou_base_scale": 0.1, "ou_theta": 0.15, "ou_sigma": 0.2}
        origins = [mapper.read(Fraction if "theta" in it else Positive, usual[it], f"{section}.{it}") for it in usual]
        base, pull, sigma = (origin.value for origin in origins)
        size = 2 * base * sigma / math.sqrt(pull * (2 - pull) or 1)  # the process's own, over the range of 2
        mapper.put("algorithm.noise_exponent", 2.0)
        mapper.note(how := "Red noise of the same size takes the place of the Ornstein-Uhlenbeck process.")
    else:
        raise SettingError(str(kind.key), f"is {name_of(kind.value)}, which steadyrl does not have. Use GaussianNoise.")
    first = mapper.read(Positive, 1.0, f"{section}.initial_scale")
    last = mapper.read(Positive, 1.0 if is_td3 else 0.02, f"{section}.final_scale")
    span = mapper.read(Count, 1 if is_td3 else 10_000, f"{section}.scale_timesteps")
    noise = [[random.value, size * first.value], [random.value + max(span.value, 1), size * last.value]]
    constant = first.value == last.value
    mapper.put(
        "algorithm.exploration_noise", noise[0][1] if constant else noise, kind, *origins, first, last, span, how=how
    )
    if random.value > learning_starts:
        mapper.put("algorithm.epsilon", [[random.value - 1, 1.0], [random.value, 0.0]], random, how="as a schedule")
    else:
        mapper.record(random.key, "not needed", "actions are random until learning starts")
        if random.value < learning_starts:
            mapper.note(
                f"Actions are random until step {learning_starts:,}, where RLlib's were until {random.value:,}."
            )
