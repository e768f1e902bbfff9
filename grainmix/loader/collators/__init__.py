"""One file for each kind of batch. `engine.loads.Collator` says what each must do."""
