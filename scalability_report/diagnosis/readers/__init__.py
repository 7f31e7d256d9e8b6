"""Read logs, dumps and recordings."""
