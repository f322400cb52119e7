"""Gather the evidence, stage by stage, and hand it to the rules."""
