"""What a rank, the publisher and the report side all use: the stored formats and their meaning.

Nothing here imports torch, or the code that runs in a rank.
"""
