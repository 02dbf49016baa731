"""`python -m alignlib`, which is the same as the `alignlib` command."""

import sys

from alignlib.cli.main import main

sys.exit(main())
