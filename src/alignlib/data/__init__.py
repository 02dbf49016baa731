"""From a file or the hub to rows of tokens, in an order that depends on the seed alone.

`sources` and `files` read raw rows. `schemas` and `messages` recognise their prompts and replies. `template` and
`encoder` turn those into tokens, and `example_builder` into what an algorithm learns from. `cache` and `stored`, or
`streamed`, hold the examples and order them. `loading` puts all of this together for a run.
"""
