"""Worker processes, each of which fills its envs' columns of a shared buffer."""
