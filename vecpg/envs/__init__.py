"""Making envs, checking what they return, and stepping them behind one interface.

Start at `interface.py`. An `EnvSource` makes single envs, `group.py` and `vector.py` batch them,
and `adapters/` hides how each kind of vector env resets.
"""
