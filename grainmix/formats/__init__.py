"""One module for each file format, and the table that registers them."""
