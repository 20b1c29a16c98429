"""The rule Discarded: a selection throws the bad elements away, so their gradient is zero.

Backward multiplies that zero by a slope that is NaN or infinite. The proof is that a selection made the zero, and it is
made anew on each pass:

1. `repair/mending/` follows each selection's zeros through the backward pass, and keeps them zero. Other rules build
   on that, so it is not in this folder. `rule.py` only proposes the sites.
2. A product with a 0/1 mask is a selection too, but it lets a NaN through to the loss. `rule.py` finds such products.
3. `masked_nans.py` follows their NaNs through the forward pass, beside the values that a true zero would have given.
   If no op could tell the two apart, those values are put in place just before backward.
"""
