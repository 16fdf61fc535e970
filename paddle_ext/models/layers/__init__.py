"""Finding the layers of a model, and changing them in place. All the tools build on this."""
