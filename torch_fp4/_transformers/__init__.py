"""The names that pickled models of format version 1 hold."""
