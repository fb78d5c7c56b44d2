"""Choosing the algorithm and the optimiser, and refusing options that those would ignore."""

from vecpg.config.algorithms import (
    ALGORITHMS,
    AUTO_ALGO,
    AUTO_ALGO_FOR_ANY_NETWORK,
    algorithms_taking,
)
from vecpg.config.options import OPTIONS, Config, flag
from vecpg.config.origins import Origin, Settings
from vecpg.config.traits import NO_TRAITS, JobTraits
from vecpg.errors import InputError

# Under `auto` these name an algorithm, whatever else is given.
_IMPLIED_ALGOS = dict.fromkeys(("baseline", "whole_episodes", "critic_minibatches"), "reinforce")


def with_method(given: Settings, traits: JobTraits = NO_TRAITS) -> Settings:
    """Replace `auto` as the algorithm and as the optimiser, and check the options against them."""
    obstacle = traits.beyond_mlps(given.get("memory", Config.memory))
    if given.get("algo", "auto") == "auto":
        given = given.overridden_by(Settings({"algo": _best_algo(given, obstacle)}, Origin.DEFAULT))
    if given.get("optimizer", "auto") == "auto":
        optimizer = "adam" if _objection_to_natural(given, obstacle) else "natural"
        given = given.overridden_by(Settings({"optimizer": optimizer}, Origin.AUTO))
    elif given["optimizer"] == "natural" and (objection := _objection_to_natural(given, obstacle)):
        raise InputError(f"the natural step {objection}. Use --optimizer auto or adam.")
    _refuse_ignored(given, traits)
    return given


def _best_algo(given: Settings, obstacle: str | None) -> str:
    for name, algo in _IMPLIED_ALGOS.items():
        if given.get(name):
            return algo
    takes_all = all(_takes(AUTO_ALGO, name, value) for name, value in given.items())
    return AUTO_ALGO if takes_all and not obstacle else AUTO_ALGO_FOR_ANY_NETWORK


def _objection_to_natural(given: Settings, obstacle: str | None) -> str | None:
    if obstacle:
        return f"trains plain MLPs, and this job has {obstacle}"
    if "natural" not in ALGORITHMS[given["algo"]].recipes:
        return f"is not for {given['algo']}"
    if "learning_rate" in given:
        return "would ignore --learning-rate, as --target-kl sets its length"
    if given.get("target_kl") == 0:
        return "needs a --target-kl above 0"
    return None


def _takes(algo: str, name: str, value: object) -> bool:
    # Such as --update-epochs 1, which says what REINFORCE and A2C do anyway.
    is_so_anyway = name != "clip_coef" and value == OPTIONS[name].default
    return algo in algorithms_taking(name) or is_so_anyway


def _refuse_ignored(given: Settings, traits: JobTraits) -> None:
    """Raise for an option that the others leave without effect."""
    algo = given["algo"]
    for name, value in given.items():
        if not _takes(algo, name, value):
            raise InputError(
                f"{algo} would ignore {flag(name)}. "
                f"Leave it out, or use --algo {' or '.join(algorithms_taking(name))}."
            )
    for name in "critic_minibatches", "critic_epochs":
        if traits.steps_together and given.get(name, 1) > 1:
            raise InputError(
                "with shared weights or an extra loss, the critic steps together with the actor. "
                f"Leave out {flag(name)}. With --algo ppo, both take many steps."
            )
    if given.get("eval_episodes") == 0 and given.keys() & {"eval_every", "target_return"}:
        raise InputError("--eval-every and --target-return need --eval-episodes of 1 or more")
    if given.get("whole_episodes") and "num_steps" in given:
        raise InputError(
            "--whole-episodes would ignore --num-steps, as each rollout lasts one episode. "
            "Leave one of them out."
        )
