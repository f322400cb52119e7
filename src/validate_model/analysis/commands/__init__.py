"""Analyse the results of a dry run of a runtime's command."""
