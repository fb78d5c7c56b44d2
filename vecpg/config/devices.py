"""Choosing the device and the engine, by rule, from what the job is like."""

from itertools import pairwise

from vecpg.config.options import Config
from vecpg.config.traits import JobTraits
from vecpg.errors import InputError
from vecpg.system.distributed import local_rank

# A step on a GPU costs about 1.5 ms of launches whatever its size. In that time one core does this
# many multiply-adds, counting a forward and a backward pass as one.
_WORK_PER_CORE = 40_000_000
_MAX_CORES = 8  # more add little to one minibatch


def best_device(config: Config, traits: JobTraits) -> tuple[str, str]:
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
    work = traits.multiply_adds_per_row or 2 * sum(a * b for a, b in pairwise(config.hidden_sizes))
    minibatch = config.num_envs * config.num_steps // config.num_minibatches
    if work * minibatch > _WORK_PER_CORE * min(config.cores, _MAX_CORES):
        return "cuda", "large minibatches"
    return "cpu", "steps this small would wait on a GPU's launches"


def choose_engine(config: Config, traits: JobTraits) -> str:
    """What `--engine auto` takes; or the engine that was named, if it can do the job."""
    needs_torch = traits.beyond_mlps(config.memory) or (traits.env_device and "an env of tensors")
    if config.cuda_graphs and config.device == "cpu":
        raise InputError("--cuda-graphs needs --device cuda")
    if config.engine == "compiled" and (needs_torch or config.device != "cpu"):
        raise InputError(
            "--engine compiled runs on the CPU, and trains plain MLPs. Use --engine torch for "
            f"{needs_torch or config.device}."
        )
    if config.engine != "auto":
        return config.engine
    return "torch" if needs_torch or config.device != "cpu" else "compiled"
