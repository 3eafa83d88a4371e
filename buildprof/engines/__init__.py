"""Finished engines: their headers and layers, how they compare with the model, and running them."""
