"""The networks that agents act with."""
