"""From a config to running processes: `Run`, its workers, and their supervisor."""
