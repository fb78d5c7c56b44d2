"""What the spaces and a policy mean for the choice of defaults, engine and device."""

from vecpg.config.traits import JobTraits
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec
from vecpg.policy.policy import Policy
from vecpg.system.gpus import gpu_count


def traits_of_spaces(observations: ObservationCodec, actions: ActionCodec) -> JobTraits:
    gaussians = actions.num_outputs - actions.num_logits
    return JobTraits(
        images=bool(observations.images),
        continuous=gaussians > 0,
        action_dimensions=len(actions.choice_sizes) + gaussians,
        observation_size=observations.num_features,
    )


def traits_of(policy: Policy, extra_loss: object, env_device: object = None) -> JobTraits:
    _, _, shared_weights = policy.weight_groups()
    user_code = "an extra loss" if extra_loss else None
    return traits_of_spaces(policy.observation_codec, policy.action_codec)._replace(
        gpus=gpu_count(),
        user_code="your own modules" if policy.user_modules else user_code,
        memory=bool(policy.observation_codec.state_size),
        steps_together=bool(extra_loss or shared_weights),
        env_device=str(env_device) if env_device else None,
        multiply_adds_per_row=policy.multiply_adds_per_row,
    )
