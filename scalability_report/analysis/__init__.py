"""From a study's records to its results. Nothing here reads, writes or draws."""
