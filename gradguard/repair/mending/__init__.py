"""Follow which elements a selection has discarded through a backward pass, and keep NaNs out of them."""
