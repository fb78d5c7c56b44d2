"""The loops that step envs and fill a buffer: on the host, compiled, and on a device."""
