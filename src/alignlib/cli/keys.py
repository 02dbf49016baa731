"""The former home of `alignlib.config.keys`."""

from alignlib.config.keys import REQUIRED, Key, all_keys, classes, keys_of, scalar_keys

__all__ = ["REQUIRED", "Key", "all_keys", "classes", "keys_of", "scalar_keys"]
