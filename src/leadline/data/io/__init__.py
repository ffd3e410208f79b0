"""From bytes to tables: finding files, decompressing them, and parsing text, Parquet and in-memory tables."""
