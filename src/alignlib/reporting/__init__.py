"""What people see of a run: the terminal, trackers, the report, comparisons and the model card."""
