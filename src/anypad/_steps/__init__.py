"""A plan as a list of steps, which every engine carries out."""
