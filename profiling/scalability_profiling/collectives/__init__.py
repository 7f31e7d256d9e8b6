"""See every collective that this process issues, whoever calls it."""
