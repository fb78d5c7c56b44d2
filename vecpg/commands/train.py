"""`vecpg.train`: a whole run in one call."""

from typing import TYPE_CHECKING, Any, overload

from vecpg.config.precedence import layered

if TYPE_CHECKING:
    from vecpg.policy.policy import Policy

MODULES = "encoder", "actor", "critic"
USER_CODE = *MODULES, "extra_loss", "eval_env"  # the arguments that are no flags


@overload
def train(env: Any = None, *, num_seeds: None = None, **options: Any) -> "Policy": ...
@overload
def train(env: Any = None, *, num_seeds: int, **options: Any) -> "list[Policy]": ...
def train(env: Any = None, *, num_seeds: int | None = None, **options: Any) -> Any:
    """Train on an id, a function that makes an env, a list of those, or a vector env.

    The options are the flags of `vecpg train`, with underscores, and `eval_env`, `encoder`,
    `actor`, `critic` and `extra_loss`. With `num_seeds` the result is a list of policies, one for
    each seed.
    """
    from vecpg.commands.seeds import train_seeds
    from vecpg.policy.storage import load
    from vecpg.trainer.loop import UnattendedTrainer

    code = {name: options.pop(name) for name in USER_CODE if name in options}
    given, _ = layered(env, options | {"num_seeds": num_seeds})
    if "num_seeds" in given:
        modules = {name: code.get(name) for name in MODULES}
        return [load(folder, **modules) for folder in train_seeds(env, given, code)]
    trainer = UnattendedTrainer(env, **options, **code)
    for _ in trainer:
        pass
    return trainer.policy
