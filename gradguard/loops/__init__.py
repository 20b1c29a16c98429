"""Adapters from a training loop to the core, for code that does not use Lightning's Trainer."""
