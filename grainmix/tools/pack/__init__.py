"""Blending and packing once, ahead of training, into Parquet files."""
