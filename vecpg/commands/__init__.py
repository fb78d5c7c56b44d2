"""What users call: the command line, `train` with its seeds, `eval` and `sweep`."""
