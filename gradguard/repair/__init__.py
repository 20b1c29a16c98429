"""Swaps, and the proofs that let them change a gradient."""
