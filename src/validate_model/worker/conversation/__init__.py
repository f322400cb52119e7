"""Hold a conversation with a real server over HTTP, as a coding agent would."""
