"""Read and write model repos: local folders, the Hub, downloads and uploads."""
