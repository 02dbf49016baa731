"""Buffers, which hold experience between sampling and updating."""
