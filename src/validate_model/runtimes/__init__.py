"""One profile per runtime: data, by version."""
