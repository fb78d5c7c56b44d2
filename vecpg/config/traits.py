"""What is known of a job beside its options."""

from typing import NamedTuple


class JobTraits(NamedTuple):
    """Before the envs are open, little is known."""

    gpus: int = 0
    user_code: str | None = None  # what the user adds to the networks or the loss, if anything
    images: bool = False
    memory: bool = False
    continuous: bool = False
    action_dimensions: int = 1  # choices and continuous values
    observation_size: int = 1  # features, without images
    time_limit: int | None = None
    steps_together: bool = False  # actor and critic share weights, or an extra loss
    env_device: str | None = None  # where an env's tensors are
    multiply_adds_per_row: int = 0

    def beyond_mlps(self, memory: str) -> str | None:
        """What the job has besides two plain MLPs, if anything. `memory` is that option's value."""
        if self.user_code or self.images:
            return self.user_code or "images"
        return "memory" if self.memory or memory != "none" else None


NO_TRAITS = JobTraits()
