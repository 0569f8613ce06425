"""One module or folder for each layer. None imports another."""
