"""`grainmix demo`: a run that is stopped, edited and resumed, with an audit of every token."""
