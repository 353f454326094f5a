"""The `numerics` section of a config. It is checked before torch is imported."""

from typing import Literal

from pydantic import Field

from steadyrl.core.settings import Settings


class Numerics(Settings):
    """How the arithmetic is done. Each of these changes the bits of the result."""

    compile: Literal["auto"] | bool = Field("auto", description="Compile the update and the actor, or run eagerly.")
    precision: Literal["fp32", "tf32", "bf16", "auto"] = Field(
        "fp32",
        description="Of the hidden layers while learning. tf32 needs a GPU. auto is bf16 where the hardware has it.",
    )
    threads: Literal["auto"] | int = Field("auto", description="The learner's threads. Acting always uses one.")
    device: str = Field("auto", description="The learner's device: cpu, cuda or cuda:N. Actors follow the env.")
    shards: int = Field(
        1,
        ge=1,
        le=1024,
        description="Equal parts of each batch, whose gradients are added in order. Learners share them.",
    )
    reproducible: bool = Field(
        True, description="false allows nondeterministic CUDA kernels and workers on unlike machines; never exact."
    )
