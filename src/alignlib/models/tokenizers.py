"""Whether two models agree on what a token id means. There are three tests, for three purposes.

All compare vocabularies as they are now, so tokens that the run's template has added count.
"""

import hashlib
import json
from typing import Any

from alignlib.models.source import ModelSource


def reads_tokens_of(source: ModelSource, policy: ModelSource) -> bool:
    """Whether `source` can be given the policy's token ids, as a reference or a critic is.

    This is looser than `has_same_tokens`, and goes one way: `source` may have a padding token that the policy lacks.
    Reward models often add one, and the policy never samples it.
    """
    if source is policy:
        return True
    if source.is_causal != policy.is_causal:
        return False
    own, needed = source.tokenizer.get_vocab().items(), policy.tokenizer.get_vocab().items()
    extra_tokens = {token for token, _ in own - needed}
    return needed <= own and extra_tokens <= {source.tokenizer.pad_token}


def has_same_tokens(a: ModelSource, b: ModelSource) -> bool:
    """Whether two models' distributions over tokens can be compared, as a teacher's and a student's are.

    Unlike `reads_tokens_of`, this allows no extra token on either side, since each would take some probability.
    """
    return a.is_causal == b.is_causal and a.tokenizer.get_vocab() == b.tokenizer.get_vocab()


def vocabulary_hash(tokenizer: Any) -> str:
    """A hash that is equal for equal vocabularies, to compare with a tokenizer that is not at hand.

    It is as strict as `has_same_tokens`, but ignores the kind of model. Stored rollouts hold it, so it must not change.
    """
    vocabulary = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    return hashlib.sha256(vocabulary.encode()).hexdigest()
