"""What a diagnosis says, in the terminal, as JSON and as a page."""
