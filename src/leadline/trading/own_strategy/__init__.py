"""A user's Python function as a strategy: declaring it, what it sees, and compiling it for either device."""
