"""What a dry run of a runtime's command shows."""
