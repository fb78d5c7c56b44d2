"""The operating system's side: files, cores and memory, forks, GPUs and torch.distributed."""
