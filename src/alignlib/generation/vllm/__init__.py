"""Sampling on vLLM servers. They are reached over HTTP alone, since vLLM needs other versions of our libraries."""
