"""Turn a `Document` into PDF, HTML, LaTeX, Markdown or terminal text, and put files in place."""
