"""The command `build`: a recipe, with no search."""
