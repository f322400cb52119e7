"""Apply the edits that findings propose."""
