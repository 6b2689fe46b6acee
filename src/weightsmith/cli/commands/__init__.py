"""One module for each command: its arguments, and how its answer is shown."""
