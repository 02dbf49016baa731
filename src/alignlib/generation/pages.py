"""The bookkeeping of a paged key-value cache: which pages are in use, and which tokens each one holds."""

import hashlib
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence

SCRATCH = 0  # the page that no row owns; padding reads and writes it


class Pages:
    """Hands out the pages 1 to `count`, of `size` tokens each. Rows that begin alike share theirs.

    A page that nobody uses keeps its tokens until it is needed for others, so a later row can still go on from them.
    """

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self._users: Counter[int] = Counter()
        self._never_used = iter(range(1, count + 1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle is first
        # A digest is of all of a row's tokens up to the end of a page, or up to the row's end within one.
        self._page_of: dict[bytes, int] = {}
        self._digests_of: dict[int, list[bytes]] = defaultdict(list)

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.count - self.in_use

    def needed_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def take(self, count: int) -> list[int]:
        """So many pages to write to. There must be enough that are `free`."""
        taken = []
        for _ in range(count):
            page = next(self._never_used, None) or self._idle.popitem(last=False)[0]
            for digest in self._digests_of.pop(page, ()):
                del self._page_of[digest]
            taken.append(page)
        self._users.update(taken)
        return taken

    def share(self, pages: Sequence[int]) -> None:
        """Adds a user to pages that `find` gave."""
        for page in pages:
            self._idle.pop(page, None)
        self._users.update(pages)

    def release(self, pages: Sequence[int]) -> None:
        """Takes a user off each of a row's pages. Its later pages will be overwritten before its earlier ones."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                self._idle[page] = None

    def remember(self, tokens: Sequence[int], pages: Sequence[int], salt: bytes = b"") -> None:
        """Notes that a row's pages hold its first `tokens`. `salt` stands for all else that their keys depend on."""
        for digest, page in zip(self._digests(tokens, salt), pages, strict=False):
            if digest not in self._page_of:
                self._page_of[digest] = page
                self._digests_of[page].append(digest)

    def find(self, tokens: Sequence[int], salt: bytes = b"") -> list[int]:
        """The pages that hold the longest known start of `tokens`. Only if that is all of them may one be part full."""
        found = []
        for digest in self._digests(tokens, salt):
            if digest not in self._page_of:
                break
            found.append(self._page_of[digest])
        return found

    def _digests(self, tokens: Sequence[int], salt: bytes) -> Iterator[bytes]:
        digest = hashlib.sha256(salt)
        for start in range(0, len(tokens), self.size):
            digest.update(array("q", tokens[start : start + self.size]))
            yield digest.digest()
