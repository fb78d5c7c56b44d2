"""Importing this registers MinAtar's games, which its package leaves to the caller."""

from minatar.gym import register_envs

register_envs()
