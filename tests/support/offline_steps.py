"""What the tests of SFT, DPO, KTO and reward models share."""

from support import tiny

# One that is packed, one that is padded, and both kinds of T5.
MODELS = [("gpt2", {}), ("bloom", {}), ("t5", {}), ("t5", {"tied": False})]


def first_step(*arguments):
    """The loss and the gradient norm of one step over all the pairs, in several micro-batches."""
    metrics = tiny.take_step(tiny.session(*arguments, "train.batch_size=14", "train.micro_batch_tokens=50"), 1)
    return [metrics["loss"], metrics["grad_norm"]]
