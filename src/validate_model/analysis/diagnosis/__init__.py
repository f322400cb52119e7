"""Find the cause of a failed load, and decide whether the fixing edit is safe to write."""
