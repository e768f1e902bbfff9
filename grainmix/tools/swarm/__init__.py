"""From small runs to the weights of a large run: the runs' design, and the fit of their losses."""
