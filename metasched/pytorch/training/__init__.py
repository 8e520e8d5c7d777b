"""Rewrites of the joint graph of a forward and a backward pass, and its partition into the two."""
