"""Vector envs in each autoreset mode, and other libraries' envs, behind the `Envs` interface.

`autoreset.adapt` is the entry point. A new way of resetting is a subclass in `autoreset.py`.
Another library's names for its spaces, time limit, wrappers or infos go in `other_libraries.py`.
"""
