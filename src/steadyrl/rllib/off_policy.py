"""The keys of DQN, Ape-X and SAC, and the ratio of learning to data that they came to in RLlib."""

from typing import Any, Literal, NamedTuple

from steadyrl.core.errors import SettingError
from steadyrl.rllib.envs import Task
from steadyrl.rllib.ledger import Count, Found, Ledger, Positive, Rate, Share, Size
from steadyrl.rllib.models import q_model, sac_model
from steadyrl.rllib.ppo import FRAGMENT, read_batch, read_reward_clip, translate_workers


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
_REPLAY = "replay_buffer_config"
_ITERATION = ("min_sample_timesteps_per_iteration", "min_sample_timesteps_per_reporting", "timesteps_per_iteration")
_STARTS = ("num_steps_sampled_before_learning_starts", f"{_REPLAY}.learning_starts", "learning_starts")


def translate_off_policy(ledger: Ledger, task: Task) -> int:
    """Returns the steps of one of RLlib's iterations."""
    defaults = _DEFAULTS[ledger.algorithm]
    (_sac if ledger.algorithm == "sac" else _dqn)(ledger, task)
    samples_per_step = _ratio(ledger, defaults)
    ledger.carry("algorithm.learning_starts", Count, defaults.learning_starts, *_STARTS)
    ledger.carry(
        "algorithm.grad_clip", Positive | None, defaults.grad_clip, "grad_clip", "grad_norm_clipping", nullable=True
    )
    ledger.carry("algorithm.tau", Share, defaults.tau, "tau")
    sync = ledger.read(Count, defaults.sync, "target_network_update_freq")
    if ledger.algorithm == "apex":
        how = "Ape-X counted samples trained, and this is env steps"
        ledger.put("algorithm.target_sync_every", round(sync.value / samples_per_step), sync, how=how)
    else:
        ledger.put("algorithm.target_sync_every", sync.value, sync)
    clip = read_reward_clip(ledger, task)
    ledger.put("algorithm.reward_clip", clip.value, clip)
    _replay(ledger, defaults)
    _exploration(ledger)
    iteration = ledger.read(Count, defaults.iteration, *_ITERATION)
    steps = max(iteration.value, ledger.config["collect_steps"])
    ledger.put("report_every", steps, iteration, how="at least an iteration" * (steps != iteration.value))
    return steps


def _ratio(ledger: Ledger, defaults: _Defaults) -> float:
    """Returns the samples trained per step."""
    workers, each = translate_workers(ledger, defaults.workers)
    n_step = ledger.carry("algorithm.n_step", Size, defaults.n_step, "n_step")
    fragment = ledger.read(Size | Literal["auto"], defaults.fragment, *FRAGMENT)
    length = n_step if fragment.value == "auto" else max(fragment.value, n_step)
    ledger.put("collect_steps", length * ledger.config["num_envs"], fragment, how=f"{length} for each env")
    batch, origins, how = read_batch(ledger, defaults.batch)
    ledger.put("algorithm.batch_size", batch, *origins, how=how)
    intensity = ledger.read(Positive, None, "training_intensity")

    def natural(count: int) -> float:
        return batch / (length * each * max(count, 1))

    def rounded(count: int) -> float:
        """Ray 2 takes whole numbers of updates a round, or of rounds an update, and counts one worker too many."""
        share = intensity.value / (batch / (length * each * (count + 1)))
        return natural(count) * (round(share) if share >= 1 else 1 / round(1 / share))

    if not intensity.value and ledger.algorithm == "apex":
        ratio: float = _APEX_SAMPLES_PER_STEP
        story = (
            "RLlib's Ape-X learned as fast as the hardware let it, so its ratio fell as workers were added, and this "
            f"file does not fix one (from Ray 2.1 it aimed at 1). "
            f"Its published Pong run trained {ratio} samples per step."
        )
    elif ledger.algorithm == "apex":
        ratio, story = (
            intensity.value,
            f"RLlib aimed at {_figure(intensity.value)} samples per step with any number of workers.",
        )
    else:
        really = rounded if intensity.value else natural
        ratio = intensity.value or natural(workers)
        others = ", ".join(f"{_figure(really(count))} at {count}" for count in _OTHER_COUNTS if count != workers)
        story = f"RLlib trained on {_figure(really(workers))} samples per step at {workers} workers"
        story += f", though training_intensity asks for {_figure(ratio)}" * (really(workers) != ratio)
        story += f". With other counts that moves: {others}."
    ledger.put("algorithm.updates_per_step", ratio / batch, intensity, how="divided by the batch size")
    ledger.defaults.pop("algorithm.updates_per_step", None)
    fixed = f"updates_per_step={ratio / batch:.4g} fixes it at {_figure(ratio)} samples per step"
    ledger.notes.insert(0, f"{story} Here {fixed}, for any workers and num_envs.")
    return ratio


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 10 else f"{number:.2g}"


def _replay(ledger: Ledger, defaults: _Defaults) -> None:
    ledger.carry("algorithm.replay.capacity", Size, defaults.capacity, f"{_REPLAY}.capacity", "buffer_size")
    is_old = ledger.has("buffer_size", "Q_model.hidden_layer_sizes", "learning_starts", "timesteps_per_iteration")
    kind = ledger.read(Any, None, f"{_REPLAY}.type")
    flag = ledger.read(bool, not (is_old and ledger.algorithm == "sac"), "prioritized_replay")
    prioritized = flag.value if flag.key or not kind.key else "prioritized" in str(kind.value).lower()
    ledger.put("algorithm.replay.prioritized", prioritized, flag if flag.key else kind)
    if flag.key:
        ledger.settle(kind.key, "not needed", "prioritized_replay decides")
    nested = ledger.read(bool, prioritized, f"{_REPLAY}.prioritized_replay")
    ledger.settle(nested.key, "not needed", "RLlib went by the buffer's type alone")
    if nested.value != prioritized or (kind.key and prioritized != ("prioritized" in str(kind.value).lower())):
        ledger.notes.append(
            "The flag prioritized_replay and the buffer's type disagree. "
            f"RLlib drew {'by priority' if prioritized else 'evenly'}, and so does this config. "
            f"For the other, set algorithm.replay.prioritized={str(not prioritized).lower()}."
        )
    alpha, beta, floor = (
        (f"{_REPLAY}.{name}", f"{_REPLAY}.prioritized_replay_{name}", f"prioritized_replay_{name}")
        for name in ("alpha", "beta", "eps")
    )
    annealing = (
        "final_prioritized_replay_beta",
        "beta_annealing_fraction",
        "prioritized_replay_beta_annealing_timesteps",
    )
    if not prioritized:
        ledger.drop("replay is not prioritized", *alpha, *beta, *floor, *annealing)
        return
    ledger.carry("algorithm.replay.priority_exponent", Positive, 0.6, *alpha)
    ledger.carry("algorithm.replay.priority_floor", Positive, 1e-6, *floor)
    first = ledger.read(Share, 0.4, *beta)
    last = ledger.read(Share, first.value, annealing[0])
    if last.key:
        steps, origins = _span(ledger, annealing[2], annealing[1], 0.2, 20_000)
        schedule = [[0, first.value], [steps, last.value]]
        ledger.put("algorithm.replay.importance_exponent", schedule, first, last, *origins, how="as a schedule")
    else:
        ledger.put("algorithm.replay.importance_exponent", first.value, first)
        ledger.drop("there is no final value to move to", *annealing)


def _span(ledger: Ledger, steps_key: str, share_key: str, share: float, steps: int) -> tuple[int, list[Found]]:
    """A schedule's length, which the oldest files give as a share of one total."""
    if ledger.has(steps_key) or not ledger.has(share_key, "schedule_max_timesteps"):
        found = ledger.read(Count, steps, steps_key)
        return max(1, found.value), [found]
    part, total = ledger.read(Positive, share, share_key), ledger.read(Count, 100_000, "schedule_max_timesteps")
    return max(1, round(part.value * total.value)), [part, total]


def _exploration(ledger: Ledger) -> None:
    usual = {"dqn": "EpsilonGreedy", "apex": "PerWorkerEpsilonGreedy", "sac": "StochasticSampling"}[ledger.algorithm]
    kind = ledger.read(Any, usual, "exploration_config.type")
    name = getattr(kind.value, "__name__", str(kind.value).rpartition(".")[2])
    if name not in (usual, "EpsilonGreedy"):
        remedy = f"Use {usual}" + ", or noisy: true." * (ledger.algorithm != "sac")
        raise SettingError(str(kind.key), f"is {name}, which steadyrl does not have. {remedy.rstrip('.')}.")
    start, end = "exploration_config.initial_epsilon", ("exploration_config.final_epsilon", "exploration_final_eps")
    length = "exploration_config.epsilon_timesteps"
    if name == "PerWorkerEpsilonGreedy":
        ledger.put("algorithm.epsilon", 0.4, kind, how="spread over the envs, where RLlib spread it over workers")
        ledger.drop("Ape-X's workers each kept a fixed epsilon", start, *end, length, "exploration_fraction")
    elif name == "StochasticSampling":
        ledger.put("algorithm.epsilon", 0.0, kind)
    elif ledger.has("epsilon") and not ledger.has(start, *end, length):
        ledger.carry("algorithm.epsilon", Rate, None, "epsilon")
    else:
        first, last = ledger.read(Share, 1.0, start), ledger.read(Share, 0.02, *end)
        steps, origins = _span(ledger, length, "exploration_fraction", 0.1, 10_000)
        schedule = [[0, first.value], [steps, last.value]]
        ledger.put("algorithm.epsilon", schedule, kind, first, last, *origins, how="as a schedule")
        if ledger.algorithm == "apex":
            ledger.put("algorithm.epsilon_spread", 0.0)


def _dqn(ledger: Ledger, task: Task) -> None:
    ledger.carry("algorithm.lr", Rate, 5e-4, "lr_schedule", "lr")
    ledger.carry("algorithm.double", bool, True, "double_q")
    ledger.carry("algorithm.dueling", bool, True, "dueling")
    atoms = ledger.read(Size, 1, "num_atoms")
    ledger.put("algorithm.distributional", atoms.value > 1, atoms)
    if atoms.value > 1:
        least, most = ledger.read(float, -10.0, "v_min"), ledger.read(float, 10.0, "v_max")
        ledger.put("algorithm.atoms", atoms.value, atoms)
        ledger.put("algorithm.support", [least.value, most.value], least, most)
        ledger.drop("a distribution is learned by cross-entropy", "td_error_loss_fn")
    else:
        loss = ledger.read(Literal["huber", "mse"], "huber", "td_error_loss_fn")
        ledger.put("algorithm.loss", "huber" if loss.value == "huber" else "squared", loss)
        ledger.drop("num_atoms is 1", "v_min", "v_max")
    if ledger.carry("algorithm.noisy", bool, False, "noisy"):
        ledger.carry("algorithm.noise_scale", Positive, 0.5, "sigma0")
        if atoms.value > 1 and ledger.algorithm == "dqn":
            ledger.put("algorithm.name", "rainbow")
            ledger.defaults.pop("algorithm.name")
            ledger.settle("run", "changed", "algorithm.name=rainbow (DQN with num_atoms and noisy)")
    else:
        ledger.drop("noisy is false", "sigma0")
    q_model(ledger, task)


def _sac(ledger: Ledger, task: Task) -> None:
    names = {"actor_lr": "actor", "critic_lr": "critic", "alpha_lr": "entropy"}
    rates = {ours: ledger.read(Rate, 3e-4, ours, f"optimization.{it}_learning_rate") for ours, it in names.items()}
    if len({rate.value for rate in rates.values()}) == 1:
        ledger.put("algorithm.lr", rates["actor_lr"].value, *rates.values())
    else:
        for ours, rate in rates.items():
            ledger.put(f"algorithm.{ours}", rate.value, rate)
    ledger.drop("RLlib's SAC ignores it, and has a rate for each network", "lr", "lr_schedule")
    ledger.carry("algorithm.initial_alpha", Positive, 1.0, "initial_alpha")
    ledger.carry("algorithm.twin_critics", bool, True, "twin_q")
    entropy = ledger.read(float | Literal["auto"], "auto", "target_entropy")
    if entropy.value != "auto":
        ledger.put("algorithm.target_entropy", entropy.value, entropy)
    elif task.continuous is False:
        ledger.put("algorithm.target_entropy_share", 0.98, entropy, how="of a random action's entropy")
        ledger.notes.append("A target of 98% of the greatest entropy keeps a policy nearly random. Our default is 0.3.")
    else:
        ledger.put("algorithm.target_entropy", None, entropy, how="-1 for each continuous component")
    sac_model(ledger, task)
