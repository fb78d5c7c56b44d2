"""Keeping an env's behaviour the same whichever process it runs in, and beside whichever envs."""
