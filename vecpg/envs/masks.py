"""Finding an env's action masks: in its observation, in its info, or from a method."""

from gymnasium.spaces import Box, Dict

from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import MAPPINGS, MASK_KEY
from vecpg.envs.interface import GymEnv
from vecpg.envs.spaces import GymSpace, leaves

MASK_METHOD = "action_masks"
# The sources of masks, as messages name them.
IN_OBSERVATION = f'observation["{MASK_KEY}"]'
IN_INFO = f'info["{MASK_KEY}"]'
FROM_METHOD = f"{MASK_METHOD}()"


def takes_masks(action_space: GymSpace) -> bool:
    return not all(isinstance(leaf.space, Box) for leaf in leaves(action_space))


def find_mask_source(observation_space: GymSpace, info: object, has_method: bool) -> str | None:
    """Where an env gives its masks, judged by the info of a reset."""
    if isinstance(observation_space, Dict) and MASK_KEY in observation_space.spaces:
        return IN_OBSERVATION
    if has_mask(info[0] if isinstance(info, list) else info):
        return IN_INFO
    return FROM_METHOD if has_method else None


def mask_source_of(env: GymEnv, info: object) -> str | None:
    return find_mask_source(env.observation_space, info, env.has_wrapper_attr(MASK_METHOD))


def has_mask(info: object) -> bool:
    return isinstance(info, MAPPINGS) and MASK_KEY in info


def mask_of(env: GymEnv, source: str | None, observation: object, info: object) -> object:
    """One env's mask for `observation`."""
    if source == FROM_METHOD:
        return env.get_wrapper_attr(MASK_METHOD)()
    holder = info if source == IN_INFO else observation
    if not (isinstance(holder, MAPPINGS) and MASK_KEY in holder):
        raise BadEnvOutput(f"no {source}, though its reset gave one. Give a mask at every step.")
    return holder[MASK_KEY]


def late_mask_error() -> BadEnvOutput:
    return BadEnvOutput(
        f"{IN_INFO} from a step, but not from its reset. Give a mask there too, or train without "
        "masks by --no-action-masks."
    )
