"""Load the code that a replay needs, without training again and without running what only a file has chosen."""
