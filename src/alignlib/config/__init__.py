"""The config: its schema, its checks, and what a resume may change."""
