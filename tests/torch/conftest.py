collect_ignore = ["jobs.py"]  # it imports PyTorch, and has no doctests
