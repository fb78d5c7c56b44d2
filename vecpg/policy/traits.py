"""What a policy means for the choice of defaults, engine and device."""

from vecpg.config.devices import JobTraits
from vecpg.policy.policy import Policy
from vecpg.system.gpus import gpu_count


def traits_of(policy: Policy, extra_loss: object, env_device: object = None) -> JobTraits:
    codec, actions = policy.observation_codec, policy.action_codec
    reasons = {
        "your own modules": policy.user_modules,
        "an extra loss": extra_loss,
        "images": codec.images,
        "memory": codec.state_size,
        "an env of tensors": env_device,
    }
    return JobTraits(
        gpu_count(),
        next((reason for reason, applies in reasons.items() if applies), None),
        bool(codec.images),
        actions.outputs > actions.logits,
        bool(extra_loss or policy.weight_groups()[2]),
        str(env_device) if env_device else None,
        policy.multiply_adds_per_row,
    )
