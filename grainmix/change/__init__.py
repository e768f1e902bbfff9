"""The planner, its report, and dealing to lanes. Nothing here reads a file."""
