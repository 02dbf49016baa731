"""Which of a checkpoint's pieces this process opens, as Python and safetensors report it."""

import collections
import os
import re
import sys
from pathlib import Path

import safetensors

PIECE = re.compile(r".*/checkpoints/\.?step-\d+/\w+-\d{5}\.safetensors")


class PieceTraffic:
    """Watches from its creation until the process ends."""

    def __init__(self):
        self.opened = []
        safe_open = safetensors.safe_open

        def audit(event, arguments):
            if event == "open":
                path, _, flags = arguments
                if flags & (os.O_WRONLY | os.O_RDWR):
                    self._note("bytes written", path)
                elif arguments[1]:  # a bare descriptor, which has no mode, is opened only to sync the file
                    self._note("bytes hashed", path)

        def noting_safe_open(path, *arguments, **options):
            self._note("bytes loaded", path)
            return safe_open(path, *arguments, **options)

        sys.addaudithook(audit)
        safetensors.safe_open = noting_safe_open

    def _note(self, kind, path):
        if PIECE.fullmatch(str(path)):
            self.opened.append((kind, Path(str(path).replace("/.step-", "/step-"))))

    def take(self):
        """The bytes written, hashed from the disk and loaded since the last call, in checkpoints that still exist."""
        counts = collections.Counter()
        for kind, path in self.opened:
            counts[kind] += path.stat().st_size if path.exists() else 0
        self.opened.clear()
        return counts
