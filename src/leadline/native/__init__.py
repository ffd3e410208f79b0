"""Per-event loops in C++. The headers hold the logic; `_core` binds them to NumPy arrays."""
