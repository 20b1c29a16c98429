"""Trace a pass, and name the inputs and ops that made its values non-finite. Nothing here repairs anything.

Start with the main path, in this order. `repair/instrumented_pass.py` drives it.

    interception    hands each torch call and backward pass to a handler; `invocation` describes one call
    forward_trace   follows non-finite values back to the input or op that they came from
    backward_trace  finds where the non-finite gradients that reach a parameter are born, on a `graph`
    culprits        turns both traces into the culprits of an incident

The other files each help with one question:

    Where was the op called, and what kind is it?  sites, quick_sites, operations
    What does the report show?                     evidence, faults, underflows, path, bad_data, batch_indices
    Has a bad value chosen a branch or a label?    steering (with a trace), choice_watch (without), choices,
                                                   orderings, made_up_labels, python_reads, watched_numbers
    Has the step noticed the bad value itself?     raised, own_checks, nan_tests_in_code, gradient_tests
    Is a 0/0 a mean over nothing?                  means, ledger, terms, derivation, losses
    How can a value be computed again?             recording
    What does a reentrant checkpoint hide?         reentrant
    Has the run diverged, or is a scale wrong?     growth, scales
"""
