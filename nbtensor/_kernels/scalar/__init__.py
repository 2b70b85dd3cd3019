"""Maths on single numbers, written without branches so that loops over it vectorize."""
