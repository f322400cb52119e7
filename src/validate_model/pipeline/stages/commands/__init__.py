"""The stages of ``--dry-run``, one for each kind of job."""
