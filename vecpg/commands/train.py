"""`vecpg.train`: a whole run in one call."""

from typing import TYPE_CHECKING, Unpack, overload

from vecpg.trainer.job import Job, TrainKeywords

if TYPE_CHECKING:
    from vecpg.policy.policy import Policy


@overload
def train(
    env: object = None, *, num_seeds: None = None, **options: Unpack[TrainKeywords]
) -> Policy: ...
@overload
def train(
    env: object = None, *, num_seeds: int, **options: Unpack[TrainKeywords]
) -> list[Policy]: ...
def train(
    env: object = None, *, num_seeds: int | None = None, **options: Unpack[TrainKeywords]
) -> "Policy | list[Policy]":
    """Train a policy, evaluate it, and store the run in a folder.

    Args:
        env: A gymnasium id (default: CartPole-v1), a function that makes one env, a list of such
            functions with one for each env, a `CompiledEnv`, or a vector env.
        num_seeds: Train this many seeds, from `seed` up, each on one core.
        eval_env: Another env to evaluate on, in any form that `vecpg.evaluate` takes.
        encoder: A torch module, or a function that makes one, from observations to the features
            that the actor and the critic share.
        actor: Such a module in place of the actor's MLP.
        critic: Such a module in place of the critic's MLP.
        extra_loss: A function of the policy and a minibatch, whose result is added to the loss.
        **options: The flags of `vecpg train --help`, with underscores, such as `num_envs=64`.

    Returns:
        The policy, whose `run_dir` is the run's folder. With `num_seeds`, a list of one per seed.
    """
    from vecpg.commands.seeds import train_seeds
    from vecpg.policy.storage import load
    from vecpg.trainer.loop import train_to_the_end

    job = Job.from_arguments(env, {**options, "num_seeds": num_seeds})
    if "num_seeds" in job.settings:
        return [load(folder, **job.code.modules) for folder in train_seeds(job)]
    return train_to_the_end(job).setup.policy
