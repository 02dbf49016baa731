# Model-written review openings, each with a warm and a sour continuation. It has its own held-out part.
path: builtin:demo
