"""Find the cause of a failure by rerunning the check with one thing changed at a time."""
