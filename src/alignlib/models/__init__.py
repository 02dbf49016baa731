"""transformers' own model classes, loaded for a role and run on ragged rows in one process.

A `ModelSource` names a checkpoint, a `ModelSpec` says what a role needs of it, and `load_network` makes the `Network`
that an engine wraps. Nothing here knows about ranks.
"""
