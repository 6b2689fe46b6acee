"""Coverage-guided fuzzing of every parser. `python -m fuzz --help` says how to run it."""
