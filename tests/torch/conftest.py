collect_ignore_glob = ["*jobs.py"]  # they import PyTorch, and have no doctests
