"""A config with every default and `auto` resolved, once the source has shown its spaces."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steadyrl.buffers.replay_size import check_memory
from steadyrl.collect.actors import ActorSpec, NetworkActorSpec
from steadyrl.collect.env_group import EnvGroupSpec, EnvInfo
from steadyrl.config.central_critic import check_central_critic, with_central_critic
from steadyrl.config.config import Config
from steadyrl.config.data import check_data, offline_defaults
from steadyrl.config.fine_tuning import gentle_start, inherited_defaults
from steadyrl.config.numerics import check_learners, resolve_numerics
from steadyrl.config.observations import Hints, describe_observations, resolve_policy, spec_resolver
from steadyrl.config.policies import DEFAULT_POLICY, PolicyConfig, has_own_critic, policy_sections, unused_keys
from steadyrl.config.policy_mapping import PolicyMapping
from steadyrl.config.schema import POLICY_SECTIONS, RunSettings
from steadyrl.config.storing import plain, stored_name
from steadyrl.core.envs import Agent
from steadyrl.core.errors import SettingError
from steadyrl.core.references import Reference
from steadyrl.core.schedules import Change, Schedules
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State, dotted, merged
from steadyrl.data.settings import is_offline
from steadyrl.data.stored import StoredData
from steadyrl.envs.goals import GoalFunctions
from steadyrl.envs.timed import Timeouts
from steadyrl.hooks.limits import Limit
from steadyrl.loop import LoopSettings, Run
from steadyrl.nets.algorithm import Algorithm
from steadyrl.nets.observation_specs import Kind
from steadyrl.nets.observations import ObservationSettings
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.runs.folder import INITIAL_WEIGHTS

_DEFAULT_STEPS, _DEFAULT_STEPS_WITH_IMAGES = 200_000, 2_000_000
_UNCONVERTED_KINDS: tuple[tuple[Kind, ...], ...] = ((), ("categories",), ("categories", "binary"))
_DEFAULT_TICKS = 16


class WrittenConfig(NamedTuple):
    data: dict[str, Any]
    references: list[Reference]  # the user's code that it names


@dataclass(frozen=True)
class ResolvedConfig:
    settings: RunSettings  # its policy sections are as the user gave them: see `policy_specs`
    env_spec: EnvGroupSpec | None  # none without `env`
    env_info: EnvInfo
    policies: dict[str, PolicyConfig]
    policy_specs: dict[str, PolicySpec]
    policy_mapping: PolicyMapping
    loop_settings: LoopSettings
    limits: list[Limit]
    env_schedules: dict[str, Any]
    notes: list[dict[str, Any]]  # events that say how something was resolved
    with_memory: set[str]  # the policies that carry a recurrent state
    data: StoredData | None = None
    goal_functions: dict[str, GoalFunctions] = field(default_factory=dict)  # of the policies with hindsight replay

    @property
    def assignment(self) -> dict[Agent, str]:
        """That of the first episode."""
        return self.policy_mapping.assignments[0]

    @property
    def offline(self) -> bool:
        return is_offline(self.settings.data)

    @cached_property
    def written(self) -> WrittenConfig:
        """The config.yaml from which the run is reproducible."""
        references: list[Reference] = []

        def name(reference: Reference) -> str:
            references.append(reference)
            return stored_name(reference)

        env = self.env_spec and self.env_spec.source.named
        settings = dict(self.settings) | {"env": env} | self.policy_mapping.players.resolved()
        data = plain({key: it for key, it in settings.items() if key not in (*POLICY_SECTIONS, "policies")}, name)
        policies = {policy: policy_sections(spec, name) for policy, spec in self.policy_specs.items()}
        # With several policies each is written out whole, so that none can inherit what is another's.
        sections = policies[DEFAULT_POLICY] if list(policies) == [DEFAULT_POLICY] else {"policies": policies}
        last = {key: data.pop(key) for key in ("numerics", "resources", "changes")}
        data = {key: it for key, it in (data | sections | last).items() if it not in ({}, [])}
        return WrittenConfig(data, references)

    @property
    def workers(self) -> int:
        """How many of those that were asked for have envs to step."""
        return min(self.settings.resources.workers, 1 if self.env_info.vector_size else self.loop_settings.num_envs)

    def describe_observations(self) -> list[str]:
        return [
            f"Observation {line}" + f" (for {name})" * (len(self.policy_specs) > 1)
            for name, policy_spec in self.policy_specs.items()
            for line in describe_observations(policy_spec, has_critic=has_own_critic(policy_spec))
        ]

    def with_changes(self, changes: Iterable[Change]) -> "ResolvedConfig":
        return replace(self, settings=self.settings.model_copy(update={"changes": tuple(changes)}))

    def schedules(self) -> Schedules:
        hyperparameters = {name: policy_spec.settings for name, policy_spec in self.policy_specs.items()}
        return Schedules(hyperparameters, self.env_schedules, self.settings.changes)

    def actor_specs(self, run: Run, *, learns: bool, greedy: bool) -> dict[str, ActorSpec]:
        numerics, specs = self.settings.numerics, self.policy_mapping.script_actor_specs()
        for name, learner in run.learners.items():
            agents, names = self.policy_mapping.agents_of(name), list(run.acting_settings(name, 0))
            specs[name] = NetworkActorSpec(
                agents, learner.policy_spec, names, bool(numerics.compile), learns, greedy, numerics.reproducible
            )
        return specs


def num_envs_of(config: Config) -> int:
    return config._settings.num_envs or max(policy.algorithm.num_envs for policy in config._policies.values())


def env_spec_of(config: Config) -> EnvGroupSpec:
    """What can be known before an env exists."""
    if config._env is None:
        raise SettingError("env", "is missing, so there is nothing to play in. Name one, such as env=CartPole-v1.")
    settings, source = config._settings, replace(config._env, global_state=config.central_critic)
    callbacks = tuple(it for it in config._callbacks if hasattr(it.load(), "on_episode_end"))
    limit = settings.max_episode_steps or source.time_limit
    resources = settings.resources
    timeouts = Timeouts(resources.step_timeout, resources.start_timeout) if resources.step_timeout else None
    return EnvGroupSpec(
        source,
        settings.seed,
        num_envs_of(config),
        limit,
        policy_map=config._players.function,
        callbacks=callbacks,
        timeouts=timeouts if resources.workers else None,
        close_timeout=resources.close_timeout,
        on_workers=bool(resources.workers),
        max_faults=resources.max_faults,
    )


def resolve(
    config: Config, env_info: EnvInfo, initial_policies: State | None = None, data: StoredData | None = None
) -> ResolvedConfig:
    """`initial_policies` are those that `initial_weights` names."""
    settings, folder = config._settings, config._document.folder
    env_spec = env_spec_of(config) if config._env else None
    policy_mapping = PolicyMapping.of(settings, config._players, config._policies, env_info.agents)
    policies, hints, spaces = config._policies, {}, {}
    for name, policy in policies.items():
        hints[name] = _hints(config, name, own := policy_mapping.spaces_of(name), env_info, initial_policies)
        spaces[name] = spec_resolver(policy, own, hints[name]).spaces
    suggested = [_defaults(config, it, spaces[name], settings.collect_steps) for name, it in policies.items()]
    vector_notes = _check_vector(settings, env_info)
    loop_settings = _loop_settings(settings, suggested, num_envs_of(config), env_info.vector_size)

    steps = loop_settings.collect_steps
    policy_specs = {name: policy_spec_of(config, name, spaces[name], steps, hints[name]) for name in policies}
    if settings.central_critic:
        check_central_critic(policy_specs.values())
    _refuse_unused_keys(config, policy_specs)
    for key in config._env_schedules:
        check_configurable(env_info, key)
    algorithms = []
    for name, policy in policies.items():
        with policy.placing_errors():
            policy_specs[name], algorithm = _build(config, name, spaces[name], steps, hints[name])
            algorithm.check(steps * policy_mapping.most_agents(name))
            _check_readers(policy_specs[name])
            if data:
                check_data(data, algorithm)
        algorithms.append(algorithm)
    if not is_offline(settings.data):
        for policy, algorithm in zip(policies.values(), algorithms):
            with policy.placing_errors():
                check_memory(algorithm, algorithms)
    check_learners(settings.resources.learners, settings.numerics.shards)
    numerics, notes = resolve_numerics(settings.numerics, algorithms, overlapping=loop_settings.policy_lag > 0)

    stop, limits = _stop(config, suggested, spaces.values())
    decided = vars(loop_settings) | {
        "max_episode_steps": env_spec.max_episode_steps if env_spec else settings.max_episode_steps,
        "stop": stop,
        "numerics": numerics,
        "callbacks": config._callbacks,
        "initial_weights": settings.initial_weights and INITIAL_WEIGHTS,
        "doctor": settings.doctor.located(folder),
        "evaluation": config._evaluation_from(folder),
    }
    settings = settings.model_copy(update=decided)
    env_spec = env_spec and replace(env_spec, num_envs=loop_settings.num_envs)
    notes += vector_notes + _wrapper_notes(env_info)
    notes += [{"kind": "data", "message": note} for note in data.notes] if data else []
    return ResolvedConfig(
        settings,
        env_spec,
        env_info,
        policies,
        policy_specs,
        policy_mapping,
        loop_settings,
        limits,
        config._env_schedules,
        notes,
        {name for name, algorithm in zip(policies, algorithms) if algorithm.memory_sizes},
        data,
    )


def policy_spec_of(
    config: Config, name: str, spaces: Spaces, collect_steps: int, hints: Hints | None = None
) -> PolicySpec:
    """One policy's sections, over the defaults of its algorithm, over those of the env."""
    policy, frames = config._policies[name], config._env.frame_stack if config._env else 1
    of_env = {"observations": {"frame_stack": frames}}
    defaults = merged(of_env, _defaults(config, policy, spaces, collect_steps))
    defaults = with_central_critic(defaults, spaces) if config.central_critic else defaults
    if hints and hints.initial is not None:
        defaults = merged(defaults, inherited_defaults(policy, hints.initial))
        if not is_offline(config.data):
            defaults = merged(defaults, gentle_start(policy.sections(defaults)["algorithm"], collect_steps))
    return resolve_policy(policy, spaces, defaults, hints)


def _defaults(config: Config, policy: PolicyConfig, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
    return merged(policy.algorithm.defaults(spaces, collect_steps), offline_defaults(config, policy.algorithm))


def _hints(config: Config, name: str, spaces: Spaces, env_info: EnvInfo, initial_policies: State | None) -> Hints:
    # A run's own config names its own copy of the weights, and has settled all that followed from them.
    begins_from_weights = Path(config.initial_weights or INITIAL_WEIGHTS).name != INITIAL_WEIGHTS
    # In a game of turns, only one agent has seen anything yet.
    first = next((seen for agent, seen in env_info.first_observations.items() if env_info.agents[agent] == spaces), {})
    if initial_policies is None:
        return Hints(first, initial={} if begins_from_weights else None)
    source = initial_policies["policies"].get(name) or next(iter(initial_policies["policies"].values()))
    theirs, ours = list(Spaces.from_state(source["spaces"]).action.parts), list(spaces.action.parts)
    if theirs != ours and sorted(theirs) == sorted(ours):
        problem = f"gives the actions as {', '.join(ours)}, but initial_weights has them as {', '.join(theirs)}."
        raise SettingError("spaces.action_order", f"{problem} Set it as in that run's config.yaml.")
    return Hints(first, source["config"]["observations"]["specs"], source["config"])


def _loop_settings(
    settings: RunSettings, suggested: list[dict[str, Any]], num_envs: int, vector_size: int | None
) -> LoopSettings:
    steps = max(own.get("collect_steps", 1024) for own in suggested)
    if vector_size:  # whole steps of the vector, about as many as each of the algorithm's usual envs would take
        steps = vector_size * max(-(-steps // vector_size), min(_DEFAULT_TICKS, steps // num_envs))
    steps = settings.collect_steps or steps
    lag = max(own.get("policy_lag", 0) for own in suggested) if settings.policy_lag is None else settings.policy_lag
    return LoopSettings(vector_size or num_envs, steps, lag, settings.report_every, settings.episode_window)


def _build(config: Config, name: str, spaces: Spaces, steps: int, hints: Hints) -> tuple[PolicySpec, Algorithm]:
    """The networks' size decides `numerics`, which the learners need before they can build their own.

    A user's module gets floats, unless it fails on those and takes what `nn.Embedding` and attention masks do.
    """
    failures: list[tuple[ObservationSettings, SettingError]] = []
    for unconverted in _UNCONVERTED_KINDS:
        policy_spec = policy_spec_of(config, name, spaces, steps, replace(hints, unconverted=unconverted))
        if all(policy_spec.observations != tried for tried, _ in failures):
            try:
                return policy_spec, policy_spec.build().algorithm
            except SettingError as error:
                failures.append((policy_spec.observations, error))
    raise failures[0][1]


def _check_readers(policy_spec: PolicySpec) -> None:
    for key, spec in policy_spec.observations.specs.items():
        if len(set(spec.read_by or ())) == 1 and not has_own_critic(policy_spec):
            problem = "cannot be honoured, since one network both acts and estimates values."
            remedy = "Use sac, or ppo with model.shared: false."
            raise SettingError(f"observations.specs.{key}.read_by", f"{problem} {remedy}")


def _stop(
    config: Config, suggested: list[dict[str, Any]], spaces: Iterable[Spaces]
) -> tuple[dict[str, Any], list[Limit]]:
    if stop := config._settings.stop:
        whole = {key: int(it) for key, it in stop.items() if isinstance(it, float) and it.is_integer()}
        return stop | whole, config._limits
    usual = _DEFAULT_STEPS_WITH_IMAGES if any(own.has_images for own in spaces) else _DEFAULT_STEPS
    steps = max(own.get("stop", {}).get("steps", usual) for own in suggested)
    return {"steps": steps}, [Limit("steps", steps, from_above=False)]


def _wrapper_notes(env_info: EnvInfo) -> list[dict[str, Any]]:
    messages = {
        "NormalizeObservation": "keeps statistics outside the policy. Evaluations use them, but an export lacks them, "
        "and a loaded policy needs policy.restore_statistics(env). With observations.normalize it needs nothing.",
        "NormalizeReward": "scales rewards by its statistics, so training's returns are in its units, unlike an "
        "evaluation's. See algorithm.reward_scale.",
    }
    return [
        {"kind": "stateful_wrapper", "message": f"The env's wrapper {name} {rest}", "warning": True}
        for name, rest in messages.items()
        if name in env_info.wrappers
    ]


def check_configurable(env_info: EnvInfo, name: str) -> None:
    """What the env would raise at, at its next reset, must be refused before the run has recorded it."""
    key = f"env_config.{name}"
    if not env_info.configurable:
        remedy = "Give it one, which is called before a reset with the settings that changed. A tensor env cannot."
        raise SettingError(key, f"cannot change mid-run, since the env has no method reconfigure(**settings). {remedy}")
    if env_info.settable is not None and name not in env_info.settable:
        taken = ", ".join(env_info.settable) or "nothing"
        raise SettingError(key, f"cannot change mid-run, since the env's reconfigure takes only {taken}. Add it there.")


def _refuse_unused_keys(config: Config, policy_specs: dict[str, PolicySpec]) -> None:
    """A key at the top level is in use if any policy uses it."""
    policies, unused = config._policies, {name: unused_keys(policy_spec) for name, policy_spec in policy_specs.items()}
    for name, policy in policies.items():
        for path, value in dotted(policy.given).items():
            written_as = f"policies.{name}.{path}" if path in policy.own_keys else path
            if value is None or config._document.is_recorded(written_as):
                continue
            for key, why in unused[name].items():
                for_nobody = path in policy.own_keys or all(key in own for own in unused.values())
                if f"{path}.".startswith(f"{key}.") and for_nobody:
                    with policy.placing_errors():
                        raise SettingError(path, f"would have no effect, since {why}. Remove it.")


def _check_vector(settings: RunSettings, env_info: EnvInfo) -> list[dict[str, Any]]:
    """A vector env is stepped as one unit. Returns the event that says which promises still hold."""
    if not (size := env_info.vector_size):
        return []
    if settings.num_envs not in (None, size):
        raise SettingError("num_envs", f"is {settings.num_envs}, but the env is a vector of {size}. Leave it out.")
    if (settings.collect_steps or 0) % size:
        problem = f"is {settings.collect_steps}, but the vector's {size} envs step together."
        raise SettingError("collect_steps", f"{problem} Use a multiple of {size}.")
    if settings.max_episode_steps and not env_info.resets_singly:
        problem = "cannot be kept, since this vector env cannot reset one env alone."
        raise SettingError("max_episode_steps", f"{problem} Set the limit in the env itself.")
    message = (
        f"The env is a vector of {size:,}, stepped as one unit, so at most one worker is used. An unbroken run is "
        "reproducible if the env is, on any backend. Its episodes cannot be re-simulated: a resume or a fault cuts "
        "them all short, and the run is then not exact."
    )
    if not env_info.resets_singly:
        message += " If it resets in the step after an ending, that step is counted, but is no transition."
    return [{"kind": "vector_env", "message": message}]
