"""Run folders, settings, and the versions of stored formats."""
