"""From a worker's raw facts to evidence: searches, comparisons and predictions. No findings."""
