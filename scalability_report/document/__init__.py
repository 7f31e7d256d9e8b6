"""One document from a study's results, and its renderings."""
