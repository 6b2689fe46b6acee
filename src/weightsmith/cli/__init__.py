"""The command: arguments and rendering, and no logic."""
