"""Which device trains: by rule, from what the job is like."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from vecpg.config.options import Config
from vecpg.errors import InputError
from vecpg.system.distributed import local_rank

if TYPE_CHECKING:
    from vecpg.policy.policy import Policy

# A step on a GPU costs about 1.5 ms of launches whatever its size. In that time one core does this
# many multiply-adds, counting a forward and a backward pass as one.
_WORK_PER_CORE = 40_000_000
_MOST_CORES = 8  # more add little to one minibatch


class Traits(NamedTuple):
    """What is known of a job beside its options. Before the envs are open, that is little."""

    gpus: int = 0
    needs_torch: str | None = None  # what in the job does, if anything
    images: bool = False
    continuous: bool = False
    steps_together: bool = False  # actor and critic share weights, or an extra loss
    env_device: str | None = None  # where an env's tensors are
    work_per_row: int = 0


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def traits_of(policy: "Policy", extra_loss: Any, env_device: Any = None) -> Traits:
    codec, actions = policy.observation_codec, policy.action_codec
    reasons = {
        "your own modules": policy.own_modules,
        "an extra loss": extra_loss,
        "images": codec.images,
        "memory": codec.state_size,
        "an env of tensors": env_device,
    }
    return Traits(
        gpu_count(),
        next((reason for reason, applies in reasons.items() if applies), None),
        bool(codec.images),
        actions.outputs > actions.logits,
        bool(extra_loss or policy.weight_groups()[2]),
        env_device and str(env_device),
        policy.work_per_row,
    )


def best_device(config: Config, traits: Traits) -> tuple[str, str]:
    """What `--device auto` takes, and why."""
    if traits.env_device:
        is_this_ranks = traits.env_device == f"cuda:{local_rank()[0]}"
        return "cuda" if is_this_ranks else traits.env_device, "the env is there"
    if config.cuda_graphs:
        return "cuda", "for --cuda-graphs"
    if not traits.gpus:
        return "cpu", "no GPU"
    if "compiled" in (config.engine, config.vectorization):
        return "cpu", "compiled code runs there"
    if traits.images:
        return "cuda", "convolutions"
    sizes = config.hidden_sizes
    work = traits.work_per_row or 2 * sum(a * b for a, b in pairwise(sizes))
    minibatch = config.num_envs * config.num_steps // config.num_minibatches
    if work * minibatch > _WORK_PER_CORE * min(config.cores, _MOST_CORES):
        return "cuda", "large minibatches"
    return "cpu", "steps this small would wait on a GPU's launches"


def checked_device(name: str) -> str:
    """The device in full. Under torchrun, `cuda` is each rank's own GPU."""
    import torch

    if name == "cpu":
        return name
    index = int(name.partition(":")[2] or local_rank()[0])
    if index >= gpu_count():
        raise InputError(
            f"--device {name} needs a GPU numbered {index}, but torch {torch.__version__} sees "
            f"{gpu_count()}. Use --device cpu, or install a CUDA build of torch on a machine with "
            "a GPU."
        )
    torch.cuda.set_device(index)
    return f"cuda:{index}"
