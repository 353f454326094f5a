"""The `numerics` section of a config. It is checked before torch is imported."""

from typing import Literal

from pydantic import Field

from steadyrl.core.settings import Settings


class Numerics(Settings):
    """Numerical settings. Each affects floating-point rounding, and so the exact results."""

    compile: Literal["auto"] | bool = Field("auto", description="Compile the update and the actor, or run eagerly.")
    precision: Literal["fp32", "tf32", "bf16", "auto"] = Field(
        "fp32",
        description="Precision of hidden layers in training. tf32 needs a GPU. auto uses bf16 where supported.",
    )
    threads: Literal["auto"] | int = Field("auto", description="The learner's threads. Acting always uses one.")
    device: str = Field("auto", description="The learner's device: cpu, cuda or cuda:N. Actors follow the env.")
    shards: int = Field(
        1,
        ge=1,
        le=1024,
        description="Number of equal shards per batch, divided among learners. Their gradients are summed in order.",
    )
    reproducible: bool = Field(
        True, description="false allows nondeterministic CUDA kernels and mixed hardware, so results may vary."
    )
