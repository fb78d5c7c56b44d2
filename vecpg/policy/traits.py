"""What a policy means for the choice of defaults, engine and device."""

from vecpg.config.devices import JobTraits
from vecpg.policy.policy import Policy
from vecpg.system.gpus import gpu_count


def traits_of(policy: Policy, extra_loss: object, env_device: object = None) -> JobTraits:
    codec, actions = policy.observation_codec, policy.action_codec
    _, _, shared_weights = policy.weight_groups()
    reasons_for_torch = {
        "your own modules": policy.user_modules,
        "an extra loss": extra_loss,
        "images": codec.images,
        "memory": codec.state_size,
        "an env of tensors": env_device,
    }
    return JobTraits(
        gpus=gpu_count(),
        needs_torch=next((reason for reason, holds in reasons_for_torch.items() if holds), None),
        images=bool(codec.images),
        continuous=actions.num_outputs > actions.num_logits,
        steps_together=bool(extra_loss or shared_weights),
        env_device=str(env_device) if env_device else None,
        multiply_adds_per_row=policy.multiply_adds_per_row,
    )
