"""From a source's path to its files, their record counts and its fingerprint."""
