"""Trading agents: their environment, their learners and their runs."""
