"""What `check` and `plan` find out without training: dry runs and estimates."""
