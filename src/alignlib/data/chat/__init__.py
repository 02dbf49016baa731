"""From a chat to the text that is trained, for any chat template. `data.template` turns that text into tokens.

One rule holds throughout: the text is what transformers renders, and each reply is trained on the prompt that sampling
would see before it. `renderer` calls the template, and `traits`, `reasoning` and `stops` learn its ways by rendering
probes. `adapter` fits a chat to those ways, and `exchanges` finds each reply in the text.
"""
