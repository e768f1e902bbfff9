"""The formats that store token ids end to end."""
