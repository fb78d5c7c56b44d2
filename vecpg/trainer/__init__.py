"""One run from start to end: set-up, the loop, logging, checkpoints and evaluation."""
