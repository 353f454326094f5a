"""The top level of a config. Each section is defined beside the code that reads it, and needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from steadyrl.core.references import Code
from steadyrl.core.schedules import Change
from steadyrl.core.settings import Fixed, Free, RestartsEnvs, Settings, conform
from steadyrl.core.spaces import SpaceSettings
from steadyrl.data.settings import DataSettings
from steadyrl.doctor.settings import DoctorSettings
from steadyrl.envs.timed import CLOSE_TIMEOUT
from steadyrl.envs.wrappers import as_list
from steadyrl.hooks.loggers.settings import LoggerSettings
from steadyrl.hooks.settings import CheckpointSettings, EvaluationSettings, SelfPlaySettings
from steadyrl.nets.numerics import Numerics
from steadyrl.serving.settings import ListenSettings

POLICY_SECTIONS = ("algorithm", "model", "observations", "actions")


class ResourceSettings(Settings):
    """Where the envs and the learners run. These do not affect results."""

    workers: int = Field(0, ge=0, description="Number of env worker processes; 0 steps envs in the main process.")
    learners: int = Field(
        1, ge=1, description="Number of learner processes, including the main one. They divide numerics.shards."
    )
    backend: Literal["process", "ray"] = Field(
        "process", description="Run workers and extra learners as local processes or on Ray."
    )
    step_timeout: float | None = Field(None, gt=0, le=1e6, description="Timeout in seconds for an env's step or reset.")
    start_timeout: float = Field(
        600.0, gt=0, le=1e6, description="Timeout in seconds for creating an env, if step_timeout is set."
    )
    close_timeout: float = Field(
        CLOSE_TIMEOUT, gt=0, le=1e6, description="Timeout in seconds for closing a worker's envs."
    )
    learner_timeout: float = Field(300.0, gt=0, le=1e6, description="Timeout in seconds for an unresponsive learner.")
    max_faults: int = Field(10, ge=0, description="Consecutive failures or lost episodes after which the run stops.")
    time_limit_minutes: float | None = Field(
        None, gt=0, description="Save and exit within this many minutes of each launch."
    )
    address: str | None = Field(None, description="Ray cluster address. Default: the current cluster, or a new one.")
    cpus: float = Field(1.0, ge=0, description="CPUs per worker: its thread limit, and its reservation on Ray.")
    gpus: float = Field(0.0, ge=0, description="GPUs that each worker reserves on Ray.")
    custom: dict[str, PositiveFloat] = Field({}, description="Custom resources that each worker reserves on Ray.")
    placement_timeout: float = Field(120.0, gt=0, description="Seconds to wait for Ray to schedule a worker.")

    def unused(self) -> dict[str, str]:
        """The settings that were given but would have no effect, with what they need."""
        on_ray = bool(self.workers) and self.backend == "ray"
        needs = {} if self.workers else dict.fromkeys(("step_timeout", "cpus"), "workers. Add --workers 1")
        if not on_ray:
            needs |= dict.fromkeys(("address", "gpus", "custom"), "workers on Ray. Add --backend ray and --workers N")
        if self.learners == 1:
            needs["learner_timeout"] = "several learners. Set resources.learners"
        elif self.backend == "ray":
            needs.pop("address", None)
        return {key: need for key, need in needs.items() if getattr(self, key) != type(self).model_fields[key].default}


class PolicySections(Settings):
    """Checked once the algorithm is known, since it says which keys there are."""

    algorithm: dict[str, Any] = Field({}, description="The algorithm's name and its settings.")
    model: dict[str, Any] = Field({}, description="The networks.")
    observations: dict[str, Any] = Field({}, description="How observations are treated.")
    actions: dict[str, Any] = Field({}, description="How continuous actions are scaled.")

    @field_validator("algorithm", mode="before")
    @classmethod
    def _a_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | type) else value


class RunSettings(PolicySections):
    env: Annotated[Any, Code(or_mapping=True)] = Field(
        None, description="A Gymnasium id, a factory, sim.jl or {command: [...]}."
    )
    env_config: RestartsEnvs[dict[str, Any]] = Field({}, description="The factory's keyword arguments.")
    wrappers: RestartsEnvs[tuple[Any, ...]] = Field(
        (), description="Env wrappers, each as NAME or NAME: {ARGUMENT: VALUE}."
    )
    spaces: SpaceSettings = SpaceSettings()
    data: DataSettings | None = Field(None, description="Stored episodes to learn from: a path, or a section.")
    listen: ListenSettings | None = Field(None, description="Train on simulators that call in over HTTP.")
    max_episode_steps: int | None = Field(
        None, ge=1, description="Truncate episodes at this length. Default: the env's limit."
    )
    seed: Fixed[int] = Field(0, ge=0, description="The seed of all random number generators.")
    num_envs: RestartsEnvs[int | None] = Field(
        None, ge=1, le=1_000_000, description="Number of parallel envs. Default: depends on the algorithm."
    )
    collect_steps: int | None = Field(None, ge=1, le=100_000_000, description="Env steps collected per iteration.")
    policy_lag: int | None = Field(
        None, ge=0, le=64, description="How many iterations the acting weights lag behind the learner."
    )
    report_every: Free[int] = Field(2048, ge=1, description="Steps between rows of metrics.jsonl.")
    episode_window: Free[int] = Field(20, ge=1, description="Number of recent episodes averaged in return_mean.")
    stop: Free[dict[str, Any]] = Field({}, description="Stopping criteria: steps, minutes or any metric.")
    checkpoint: Free[CheckpointSettings] = CheckpointSettings()
    evaluation: Free[EvaluationSettings] = EvaluationSettings()
    loggers: Free[LoggerSettings] = LoggerSettings()
    doctor: Free[DoctorSettings] = DoctorSettings()
    policies: dict[str, PolicySections] = Field({}, description="Policies by name, each with its own overrides.")
    policy_map: RestartsEnvs[dict[str, str] | str | Callable[..., Any]] = Field(
        {}, description="Maps each agent, or pattern such as red_*, to a policy; or a function of agent and episode."
    )
    scripted: RestartsEnvs[dict[str, Any]] = Field(
        {}, description="Scripted policies by name, each as file.py:function."
    )
    teams: RestartsEnvs[tuple[str | tuple[str, ...], ...]] = Field(
        (), description="Groups of agents, or patterns, that form a team."
    )
    self_play: RestartsEnvs[SelfPlaySettings | None] = Field(
        None, description="Train against the latest self and past snapshots."
    )
    central_critic: Fixed[bool] = Field(
        False, description="Critics also see the env's state(), or every agent's observation."
    )
    callbacks: tuple[Any, ...] = Field((), description="Callback classes, each as file.py:Class.")
    initial_weights: Fixed[str | Path | None] = Field(
        None, description="Weights to start from: RUN, RUN@CHECKPOINT, a policy or a state_dict file."
    )
    numerics: Numerics = Numerics()
    resources: Free[ResourceSettings] = ResourceSettings()
    changes: Fixed[tuple[Change, ...]] = Field((), description="A log of mid-run changes, written by the run.")

    @property
    def needs_env(self) -> bool:
        """False if experience comes from elsewhere, so that `env`, if there is one, is only evaluated on."""
        return self.data is None and self.listen is None

    @field_validator("wrappers", mode="before")
    @classmethod
    def _a_lone_wrapper(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("self_play", mode="before")
    @classmethod
    def _a_bare_switch(cls, value: Any) -> Any:
        switch = conform(bool, value) if isinstance(value, str | bool) else value
        return {} if switch is True else None if switch is False else value
