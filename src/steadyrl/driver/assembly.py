"""Builds a run's parts and hooks from its config. A new feature is wired in here, and nowhere in the loop."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from steadyrl.buffers.stored import StoredBuffer
from steadyrl.collect.env_pool import PRELOAD, EnvPool
from steadyrl.collect.source import Source
from steadyrl.config.config import Config
from steadyrl.config.hindsight import with_hindsight
from steadyrl.config.listening import check_listening
from steadyrl.config.numerics import further_devices
from steadyrl.config.policy_mapping import PolicyMapping
from steadyrl.config.resolve import ResolvedConfig, env_spec_of, num_envs_of, resolve
from steadyrl.config.schema import ResourceSettings
from steadyrl.config.storing import plain, stored_name
from steadyrl.core.envs import Agent
from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import Spaces
from steadyrl.data.dataset import open_dataset
from steadyrl.data.settings import is_offline
from steadyrl.data.stored import StoredData
from steadyrl.doctor.hook import Doctor
from steadyrl.driver.initial_weights import initial_weights_path, source_policies
from steadyrl.driver.matches import Matchmaker
from steadyrl.driver.saved_policies import policies_state
from steadyrl.envs.env_list import AGENT
from steadyrl.hooks.callbacks import Callbacks, RunControl, Setter
from steadyrl.hooks.evaluation import Evaluation, Evaluator, VideoRecorder, Videos
from steadyrl.hooks.goal_check import GoalCheck
from steadyrl.hooks.limits import Limits
from steadyrl.hooks.loggers.hook import Logger
from steadyrl.hooks.records import Notices, Records, ScriptedScores, Warnings
from steadyrl.hooks.remote_control import RemoteControl
from steadyrl.hooks.self_play import SelfPlay, past_actor_specs
from steadyrl.hooks.terminal import Terminal
from steadyrl.learning.learner import Learner
from steadyrl.learning.learner_group import LearnerGroup
from steadyrl.loop import Hook, Run
from steadyrl.nets.columns import HOST, Storage
from steadyrl.runs.folder import RunFolder
from steadyrl.sources.dataset import DatasetSource
from steadyrl.sources.external import ExternalSource
from steadyrl.workers import Pool, Resources, open_pool


def start_source(config: Config, cleanup: ExitStack) -> tuple[ResolvedConfig, Source]:
    """The source must exist before the config can be resolved, since defaults follow its spaces."""
    config.loggers.check_installed()
    resources = config.resources
    for key, need in resources.unused().items():
        raise SettingError(f"resources.{key}", f"has no effect without {need}, or leave it out.")
    check_listening(config)
    source, data = _open_source_and_data(config, cleanup)
    initial = source_policies(path) if (path := initial_weights_path(config)) else None
    return with_hindsight(resolve(config, source.env_info(), initial, data), cleanup), source


def _open_source_and_data(config: Config, cleanup: ExitStack) -> tuple[Source, StoredData | None]:
    """The source, and the stored episodes if there are any. An offline run opens its env only to see the spaces."""
    if (settings := config.data) is None:
        return _open_source(config, cleanup), None
    dataset = open_dataset(settings)
    if not is_offline(settings):
        source = _open_source(config, cleanup)
        return source, StoredData(dataset, settings, _sole_spaces(source.env_info().agents))
    resources = config.resources
    if not config._env:
        if resources.workers:
            problem = "would have no effect, since an offline run without an env has nothing to step or to evaluate."
            raise SettingError("resources.workers", f"{problem} Leave it out.")
        data = StoredData(dataset, settings, None)
        return DatasetSource(data, {AGENT: data.spaces}), data
    with pool_for(resources) as pool:
        agents = EnvPool(pool, replace(env_spec_of(config), num_envs=1), resources.workers).env_info().agents
    if config.policy_map:  # it says whom the policy plays in an evaluation
        mapping = PolicyMapping.of(config._settings, config._players, config._policies, agents)
        spaces = mapping.spaces_of(*config._policies)
    else:
        spaces = _sole_spaces(agents)
    data = StoredData(dataset, settings, spaces)
    return DatasetSource(data, {agent: data.spaces if it == spaces else it for agent, it in agents.items()}), data


def _sole_spaces(agents: dict[Agent, Spaces]) -> Spaces:
    first, *others = agents.values()
    if others:
        remedy = "For an offline run, say in policy_map whom the policy plays. Otherwise leave one of them out."
        raise SettingError("data", f"holds the episodes of one agent, but the env has several. {remedy}")
    return first


def _open_source(config: Config, cleanup: ExitStack) -> Source:
    if config.listen:
        callbacks = [it for it in config._callbacks if hasattr(it.load(), "on_episode_end")]
        source = ExternalSource(config.listen, config.spaces, config.seed, num_envs_of(config), callbacks)
        return cleanup.enter_context(closing(source))
    resources = config.resources
    return EnvPool(cleanup.enter_context(pool_for(resources)), env_spec_of(config), resources.workers)


def build_run(resolved: ResolvedConfig, source: Source) -> Run:
    settings, loop_settings, schedules = resolved.settings, resolved.loop_settings, resolved.schedules()
    slots = source.slots or loop_settings.num_envs * len(resolved.assignment)
    storage = Storage(settings.numerics.device)
    learners, common = {}, {"seed": settings.seed, "slots": slots, "collect_steps": loop_settings.collect_steps}
    for name, spec in resolved.policy_specs.items():
        goals, data = resolved.goal_functions.get(name), StoredBuffer(resolved.data, spec) if resolved.data else None
        learners[name] = Learner(name, spec, settings.numerics, storage, **common, goal_functions=goals, data=data)
        learners[name].use(schedules.at(name, 0))
    run = Run(loop_settings, source, learners, schedules, resolved.assignment)
    actor_specs = resolved.actor_specs(run, learns=True, greedy=False)
    if settings.self_play:
        actor_specs |= past_actor_specs(actor_specs, resolved.assignment, resolved.policy_mapping.teams)
    source.set_actors(actor_specs)
    return run


def start_learners(resolved: ResolvedConfig, run: Run, cleanup: ExitStack) -> None:
    """Starts the further learners of `resources.learners`. This process is the first."""
    resources, numerics = resolved.settings.resources, resolved.settings.numerics
    if resources.learners == 1:
        return
    each = {"cpus": int(numerics.threads), "gpus": float(numerics.device != HOST), "custom": {}}
    pool = pool_for(resources.model_copy(update=each | {"workers": resources.learners - 1}), [LearnerGroup.__module__])
    devices, patience = further_devices(resources, numerics), (resources.learner_timeout, resources.max_faults)
    group = LearnerGroup(pool, run.learners, numerics, devices, *patience, run.emit)
    cleanup.callback(group.close)
    group.start()


def build_evaluator(resolved: ResolvedConfig, run: Run, cleanup: ExitStack, trust_code: bool) -> Evaluator | None:
    """The evaluator starts with the run, so that a mistake in its settings shows before any training is done."""
    settings = resolved.settings.evaluation
    if settings.every is None or resolved.env_spec is None:
        for key in ("video", "from_return"):
            if getattr(settings, key) is not type(settings).model_fields[key].default:
                problem = "would have no effect in a run that is never evaluated."
                raise SettingError(f"evaluation.{key}", f"{problem} Set evaluation.every.")
        return None
    if settings.video:
        VideoRecorder(resolved.env_spec, settings).check()
    resources = evaluation_resources(resolved.settings.resources, resolved.loop_settings.policy_lag)
    pool = cleanup.enter_context(pool_for(resources))
    evaluator = Evaluator(pool, resources.workers, resolved.env_spec, settings)
    evaluator.check(resolved.env_info.agents)
    compiled = bool(resolved.settings.numerics.compile)
    matchmaker = Matchmaker(settings, resolved.policy_mapping, run.learners, compiled, trust_code=trust_code)
    evaluator.set_match(matchmaker.match(resolved.actor_specs(run, learns=False, greedy=not settings.sample)))
    return evaluator


def evaluation_resources(training: ResourceSettings, policy_lag: int) -> ResourceSettings:
    """Evaluation's workers take turns with those of training, so they reserve no CPU of their own."""
    if training.cpus >= 2:
        return training
    # The learner's core is idle meanwhile, but it comes with no GPU or licence for a further worker.
    learners_core = training.workers > 0 and policy_lag > 0 and not (training.gpus or training.custom)
    return training.model_copy(update={"cpus": 0, "workers": training.workers + learners_core})


def build_hooks(
    resolved: ResolvedConfig, run: Run, folder: RunFolder, evaluator: Evaluator | None, setter: Setter, *, verbose: bool
) -> list[Hook]:
    """In the order in which they hear of things: what adds to a row comes before what reads it."""
    settings, mapping = resolved.settings, resolved.policy_mapping
    hooks: list[Hook] = [Notices()]
    if scripted := mapping.playing_scripts():
        hooks.append(ScriptedScores(scripted))
    if resolved.goal_functions:
        hooks.append(GoalCheck(resolved.goal_functions))
    if settings.self_play:
        hooks.append(SelfPlay(settings.self_play, run, mapping.teams, settings.seed))
    hooks += [Callbacks(settings.callbacks, RunControl(run, setter, folder.path)), RemoteControl(folder, setter)]
    if evaluator:
        hooks.append(Evaluation(evaluator, settings.evaluation, folder.best_policy_path, policies_state))
    doctor = Doctor(settings.doctor, resolved.written.data, run, folder, policies_state)
    hooks += [Limits(resolved.limits), doctor, Records(folder)]
    if evaluator and settings.evaluation.video and resolved.env_spec:
        hooks.append(Videos(VideoRecorder(resolved.env_spec, settings.evaluation), evaluator.match, folder))
    hooks += [Logger(name, options, folder) for name, options in settings.loggers]
    hooks.append(Terminal(_introduction(resolved, run, folder), resolved.limits, folder) if verbose else Warnings())
    return hooks


def pool_for(resources: ResourceSettings, preload: Sequence[str] = PRELOAD) -> Pool:
    return open_pool(
        resources.backend if resources.workers else "inline",
        preload=tuple(preload),
        resources=Resources(resources.cpus, resources.gpus, resources.custom),
        address=resources.address,
        patience=resources.placement_timeout,
    )


def _introduction(resolved: ResolvedConfig, run: Run, folder: RunFolder) -> list[str]:
    settings, numerics = resolved.settings, resolved.settings.numerics
    steps = f"{settings.collect_steps:,} steps an iteration"
    lines = [f"{run.source.title}: {run.source.describe()}, {steps}, seed {settings.seed}"]
    lines += resolved.describe_observations()
    for name, learner in run.learners.items():
        algorithm = learner.algorithm
        parameters = sum(group.vector.numel() for group in learner.weights.groups.values())
        title = str(plain(algorithm.settings.name, stored_name)).rpartition(":")[2].upper()
        whose = f" for {name}" if len(run.learners) > 1 else ""
        lines.append(f"{title}{whose}: {parameters:,} parameters" + (f", {it}" if (it := algorithm.summary()) else ""))
    on = f"{numerics.threads} thread{'s' * (numerics.threads != 1)}" if numerics.device == "cpu" else numerics.device
    lines.append(f"{'Compiled' if numerics.compile else 'Eager'}, {numerics.precision}, {on}")
    if numerics.shards > 1:
        learners = settings.resources.learners
        lines[-1] += f", {numerics.shards} shards on {learners} learner{'s' * (learners > 1)}"
    until = " or ".join(f"{limit.key[5:]} {limit.value:,.10g}" for limit in resolved.limits) or "Ctrl-C"
    return [*lines, f"Until {until}, into {folder.shown_path}"]
