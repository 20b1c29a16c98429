"""How the rule Samples finds bad rows, shows that rows are samples, and leaves the bad ones out."""
