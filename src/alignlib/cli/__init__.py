"""The `alignlib` command: `main.py`, and a thin file for each command, which parses its arguments and prints."""
