# yaml-language-server: $schema=policy.schema.json
# For long unattended runs: keep training, at the price of approximate repairs and snapshots in host memory.
actions: [repair, skip, rollback]  # roll back when the skip budget is spent, or weights or optimizer state go bad
repair:
  accept: [exact, convention, approximate]  # `approximate` drops the gradient through singular elements
rollback:
  every_n_steps: 100  # how often a snapshot is taken
  keep: 2             # each holds the weights, buffers and optimizer state
  max_rollbacks: 3    # halt when one more is needed
spike:                # skip a step whose loss or gradient norm is a finite outlier
  sigmas: 6           # standard deviations above the recent mean
  window: 128         # in steps
