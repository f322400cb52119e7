"""All that yields or stores a snapshot: folders, the Hub, downloads and uploads."""
