"""Loading tokenizers, behind one interface."""
