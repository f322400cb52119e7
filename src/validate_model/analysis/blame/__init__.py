"""What experiments showed of a failure's cause, and where two releases differ."""
