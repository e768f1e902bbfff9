"""Where a run stands, and the pure arithmetic that changes it. Nothing here does I/O."""
