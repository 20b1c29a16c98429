# yaml-language-server: $schema=policy.schema.json
# Halt at the first incident, with the diagnosis. For CI.
actions: []
nonfinite_loss: skip  # `skip` is not among the actions, so this halts too
