"""The top level of a config. Each section is defined beside the code that reads it."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from steadyrl.core.annotations import conform
from steadyrl.core.references import Code
from steadyrl.core.settings import Settings
from steadyrl.core.timeline import Change
from steadyrl.hooks.evaluation import EvaluationSettings
from steadyrl.hooks.loggers.settings import LoggerSettings
from steadyrl.hooks.saving import CheckpointSettings
from steadyrl.hooks.self_play import SelfPlaySettings
from steadyrl.nets.program import Numerics

POLICY_SECTIONS = ("algorithm", "model", "observations", "actions")
NEVER_CHANGE_A_RESULT = ("resources", "report_every", "checkpoint", "evaluation", "stop", "episode_window", "loggers")


class ResourceSettings(Settings):
    """Where the envs run. None of this changes a result."""

    workers: int = Field(0, ge=0, description="Processes that step the envs; 0 steps them in this one.")
    backend: Literal["process", "ray"] = Field("process", description="What the workers run on.")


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
    env: Annotated[Any, Code()] = Field(description="A registered id, package.module:factory or file.py:factory.")
    env_config: dict[str, Any] = Field({}, description="The factory's keyword arguments.")
    max_episode_steps: int | None = Field(None, ge=1, description="Episodes are truncated here. Default: the env's.")
    seed: int = Field(0, ge=0, description="Every random stream derives from it.")
    num_envs: int | None = Field(None, ge=1, le=1_000_000, description="Copies of the env. Default: the algorithm's.")
    collect_steps: int | None = Field(None, ge=1, le=100_000_000, description="Steps between two learning phases.")
    policy_lag: int | None = Field(None, ge=0, le=64, description="Phases by which acting trails learning.")
    report_every: int = Field(2048, ge=1, description="Steps between rows of metrics.jsonl.")
    episode_window: int = Field(20, ge=1, description="return_mean is over the last so many episodes.")
    stop: dict[str, Any] = Field({}, description="Limits on steps, minutes or any metric. The first reached stops.")
    checkpoint: CheckpointSettings = CheckpointSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    loggers: LoggerSettings = LoggerSettings()
    policies: dict[str, PolicySections] = Field({}, description="By name, each with what it overrides.")
    policy_map: dict[str, str] | str | Callable[..., Any] = Field(
        {}, description="The player of each agent or pattern, such as red_*; or a function of agent and episode."
    )
    scripted: dict[str, Any] = Field({}, description="Players that do not learn, by name, each as file.py:function.")
    teams: tuple[str | tuple[str, ...], ...] = Field((), description="Agents, or patterns, that are on one side.")
    self_play: SelfPlaySettings | None = Field(None, description="Train against the latest self and past snapshots.")
    central_critic: bool = Field(False, description="Critics also see the env's state(), or every agent's observation.")
    callbacks: tuple[Any, ...] = Field((), description="Your classes, each as file.py:Class.")
    initial_weights: str | Path | None = Field(None, description="A run, or a state_dict file, to start from.")
    numerics: Numerics = Numerics()
    resources: ResourceSettings = ResourceSettings()
    changes: tuple[Change, ...] = Field((), description="Changes made mid-run. The run writes them here itself.")

    @field_validator("self_play", mode="before")
    @classmethod
    def _a_bare_switch(cls, value: Any) -> Any:
        switch = conform(bool, value) if isinstance(value, str | bool) else value
        return {} if switch is True else None if switch is False else value
