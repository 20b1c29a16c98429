"""How `gradguard run` guards a script that knows nothing of the guard."""
