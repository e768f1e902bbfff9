"""What comes from MaxText: its job configs and its data checkpoints."""
