"""The ranks of a run, each one's place in the mesh, and the collectives among them."""
