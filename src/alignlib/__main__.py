import sys

from alignlib.cli.main import main

sys.exit(main())
