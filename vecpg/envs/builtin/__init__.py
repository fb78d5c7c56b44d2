"""The envs that ship with vecpg."""
