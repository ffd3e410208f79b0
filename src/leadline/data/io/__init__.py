"""Turns bytes into tables, whoever the vendor is: finding and decompressing files, and parsing CSV and Parquet."""
