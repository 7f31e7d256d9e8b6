"""What the scalability report says: its sentences, tables and JSON."""
