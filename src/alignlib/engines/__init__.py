"""Plain torch and DeepSpeed behind one interface, and the division of work among ranks."""
