"""The DeepSpeed engine. No other package imports DeepSpeed."""
