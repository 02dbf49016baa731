"""From a file or the hub to rows of tokens, in an order that depends on the seed alone.

`sources`, `folders` and `formats` read raw rows. `columns`, `schemas` and `message_reader` recognise their prompts and
replies. `chat` renders those, `template` and `encoder` turn the text into tokens, and `example_builder` into what an
algorithm learns from. `image_files` and `image_places` give a row its images, `images` decodes them, and
`image_processor` finds their tokens. `cache` and `stored`, or `streamed`, hold the examples and order them. `loading`
puts all of this together for a run.
"""
