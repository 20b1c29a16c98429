"""Thin loops over the driver, for code that does not use Lightning's Trainer."""
