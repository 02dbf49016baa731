"""From a file or the hub to rows of tokens, in an order that depends on the seed alone."""
