"""The `.ggrepro` file, from which `gradguard replay` runs one step again."""
