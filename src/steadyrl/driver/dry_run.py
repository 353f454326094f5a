"""`steadyrl train --dry-run`: says what a config would do, and writes nothing."""

from collections.abc import Iterator
from contextlib import ExitStack

from steadyrl.config.config import Config
from steadyrl.config.resolve import ResolvedConfig
from steadyrl.config.storing import stored_name
from steadyrl.config.suitability import describe_suited
from steadyrl.core.documents import to_yaml
from steadyrl.core.validation import located
from steadyrl.doctor.task_checks import GOAL_ENV
from steadyrl.driver.assembly import start_source


def describe(config: Config) -> str:
    """YAML that can be trained from, with the plan in comments at its end."""
    with ExitStack() as cleanup, located(config._document):
        resolved, _ = start_source(config, cleanup)
        lines = list(_plan_lines(resolved))
    data, references = resolved.written
    text = to_yaml(data)
    for reference in references:  # a run names its own copy of a file, and there is none yet
        if reference.path is not None:
            names = stored_name(reference), str(reference.target)
            copy, original = (to_yaml({"k": name}).removeprefix("k: ").rstrip() for name in names)
            text = text.replace(copy, original)
    return text + "\n" + "".join(f"# {line}\n" for line in lines)


def _plan_lines(resolved: ResolvedConfig) -> Iterator[str]:
    size, num_envs = resolved.loop_settings.collect_steps, resolved.loop_settings.num_envs
    limit = next((limit.value for limit in resolved.limits if limit.metric == "steps"), None)
    iterations = int(-(-(limit or 1_000_000) // size))
    span = "In the first" if limit is None else "Up to"
    where = "from stored data alone" if resolved.offline else f"over {num_envs} envs"
    yield f"{span} {iterations * size:,} steps: {iterations:,} iterations of {size:,}, {where}."
    if resolved.data:
        yield f"Data: {resolved.data.describe()}, mapped from the disk."
    yield from () if resolved.offline else describe_suited(resolved.policy_specs, resolved.env_info)
    yield from resolved.describe_observations()
    for name, policy_spec in resolved.policy_specs.items():
        algorithm, agents = policy_spec.build().algorithm, len(resolved.policy_mapping.agents_of(name))
        trained = sum(it.numel() for it in algorithm.parameters() if it.requires_grad)
        row = sum(rows.nbytes for rows in policy_spec.spaces.blank_observations(1).values())
        frames = policy_spec.observations.frame_stack * size * agents * (1 + resolved.loop_settings.policy_lag)
        # Each trained parameter also has a gradient and Adam's two averages.
        networks = sum(it.nbytes for it in algorithm.state_dict().values()) + 3 * 4 * trained
        memory = {"networks and optimiser": networks, "observations being collected": row * frames}
        updates, buffers = algorithm.forecast(iterations, size, size * agents)
        memory |= {} if resolved.offline else buffers
        whose = f"{name}: " if len(resolved.policy_specs) > 1 else ""
        yield f"{whose}{updates or 'Updates as the algorithm decides'}, of {trained:,} parameters."
        parts = ", ".join(f"{_bytes(count)} for {part}" for part, count in memory.items())
        yield f"{whose}Memory: {_bytes(sum(memory.values()))}, besides Python, torch and the envs: {parts}."
    yield from (note["message"] for note in resolved.notes if note["kind"] != GOAL_ENV)


def _bytes(count: float) -> str:
    unit, size = next((it for it in (("GB", 1e9), ("MB", 1e6)) if count >= it[1]), ("kB", 1e3))
    return f"{count / size:,.1f} {unit}"
