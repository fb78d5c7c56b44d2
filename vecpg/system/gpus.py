"""The GPUs that torch sees. Torch is imported only when one of these is called."""

from vecpg.errors import InputError
from vecpg.system.distributed import local_rank


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def checked_device(name: str) -> str:
    """Select a device, and return its full name. Under torchrun, `cuda` is the local rank's GPU."""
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
