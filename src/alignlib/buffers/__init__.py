"""What holds experience between sampling and updating."""
