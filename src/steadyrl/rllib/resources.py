"""Env runners and learners, and the batch that they make together."""

from typing import Any, NamedTuple

from pydantic import PositiveFloat

from steadyrl.config.conversion import Count, Found, Positive, Size
from steadyrl.rllib.keys import Mapper

RUNNERS = ("num_env_runners", "num_rollout_workers", "num_workers")
ENVS_OF_EACH = ("num_envs_per_env_runner", "num_envs_per_worker")
FRAGMENT = ("rollout_fragment_length", "sample_batch_size")
ITERATION = ("min_sample_timesteps_per_iteration", "min_sample_timesteps_per_reporting", "timesteps_per_iteration")


class Batch(NamedTuple):
    size: int  # for all learners together
    origins: list[Found]
    how: str


def translate_runners(mapper: Mapper, default: int) -> tuple[int, int]:
    """Returns the workers, and the envs of each."""
    workers = mapper.read(Count, default, *RUNNERS)
    each = mapper.read(Size, 1, *ENVS_OF_EACH)
    mapper.put("resources.workers", workers.value, workers)
    mapper.put("num_envs", max(workers.value, 1) * each.value, workers, each, how="workers × envs of each")
    reserved: tuple[tuple[str, str, Any, Any], ...] = (
        ("cpus", "num_cpus", Positive, 1),
        ("gpus", "num_gpus", Positive, 0),
        ("custom", "custom_resources", dict[str, PositiveFloat], {}),
    )
    for ours, theirs, kind, usual in reserved:
        found = mapper.read(kind, usual, f"{theirs}_per_env_runner", f"{theirs}_per_worker")
        if not workers.value:
            mapper.record(found.key, "not needed", "there are no workers to reserve it for")
        elif found.value == usual:
            mapper.record(found.key, "not needed", "it is our default too")
        else:
            mapper.put(f"resources.{ours}", found.value, found)
            if ours != "cpus":  # only Ray can reserve these
                mapper.put("resources.backend", "ray", found)
    return workers.value, each.value


def learners_of(mapper: Mapper) -> Found:
    found = mapper.read(Count, 0, "num_learners")
    return found._replace(value=max(found.value, 1))


def read_batch(mapper: Mapper, default: int) -> Batch:
    batch, learners = (
        mapper.read(Size, default, "train_batch_size_per_learner", "train_batch_size"),
        learners_of(mapper),
    )
    is_each = batch.key.endswith("per_learner") if batch.key else mapper.algorithm in ("sac", "cql")
    if is_each and learners.value > 1:
        return Batch(batch.value * learners.value, [batch, learners], "for all learners together")
    return Batch(batch.value, [batch], "")


def translate_learners(mapper: Mapper) -> None:
    """After the algorithm, since the learners share out its batch."""
    learners, config = learners_of(mapper), mapper.config
    rows = config.get("algorithm.minibatch_size") or config["algorithm.batch_size"]
    if learners.value == 1:
        mapper.record(learners.key, "not needed", "the run's own process learns")
    elif rows % (learners.value * config.get("model.sequence_length", 1)):
        mapper.put("resources.learners", 1, learners, how=f"{learners.value} cannot share {rows} rows evenly")
    else:
        mapper.put("resources.learners", learners.value, learners)
        mapper.put("numerics.shards", learners.value, learners)


def translate_gradient_clip(mapper: Mapper, default: float | None) -> None:
    limit = mapper.read(Positive | None, default, "grad_clip", "grad_norm_clipping", nullable=True)
    by = mapper.read(str, "global_norm", "grad_clip_by")
    apart = mapper.algorithm in ("sac", "iql") and limit.value is not None
    mapper.put("algorithm.grad_clip", limit.value, limit, how="of all networks together, not of each" * apart)
    if limit.value is not None and by.value != "global_norm":
        mapper.record(by.key, "changed", "algorithm.grad_clip limits the norm of the whole gradient")
    else:
        mapper.record(by.key, "not needed", "a limit is always on the norm of the whole gradient")
