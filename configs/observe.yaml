# Diagnose and change nothing: the run is the unguarded one, NaN weights included.
actions: [observe]
