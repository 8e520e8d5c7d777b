"""Expressions, statements and programs, with their text form and index arithmetic."""
