# Repair what can be proven, skip the rest, and halt when the run stops making progress.
actions: [repair, skip]  # tried in order. When none applies, training halts
nonfinite_loss: observe  # a non-finite loss with finite gradients: take the step, or `skip` it
repair:
  accept: [exact, convention]  # the fidelities that a repair may have
skip:
  max_consecutive: 10  # halt after this many skips in a row
  max_share: 0.2       # halt when more than this share of the window is skipped
  window: 100          # in steps
