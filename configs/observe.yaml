# yaml-language-server: $schema=policy.schema.json
# Diagnose and change nothing: the run is the unguarded one, NaN weights included.
actions: [observe]
