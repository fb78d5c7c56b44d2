"""The learner that serves all algorithms. `config.algorithms` says how they differ."""
