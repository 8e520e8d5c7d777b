"""The model of a kernel that primitives edit: stages, their loops, and where each is placed."""
