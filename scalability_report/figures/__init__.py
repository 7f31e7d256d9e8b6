"""Figures, through matplotlib's object interface only."""
