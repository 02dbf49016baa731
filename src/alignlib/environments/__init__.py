"""Episodes: the model takes turns with tools or an environment.

`player.py` starts them, `play.py` is the loop over turns, and `transcript.py` keeps the tokens. The other side of an
episode is a `Session`, which a `Source` makes: `python.py`, `mcp.py` and `openenv.py` have one each.
"""
