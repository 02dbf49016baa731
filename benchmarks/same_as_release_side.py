"""One side of same_as_release.py: trains a list of experiments with the alignlib that PYTHONPATH names.

It uses only the public API, so that every release can run it.
"""

import gc
import json
import sys
from pathlib import Path

gc.set_threshold(100_000)

import alignlib  # noqa: E402


def main(checkout, listing):
    if not Path(alignlib.__file__).is_relative_to(checkout):
        raise SystemExit(f"{alignlib.__file__} was imported, which is not in {checkout}.")
    for folder, arguments in json.loads(Path(listing).read_text()).items():
        gc.freeze()  # DeepSpeed collects garbage for each engine, which need not pass over all that is imported
        alignlib.Run(alignlib.compose([*arguments, f"output_dir={folder}"])).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
