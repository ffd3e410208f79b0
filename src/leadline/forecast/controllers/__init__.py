"""Rules that tune training as it runs. They read and write the signal bus, inside the captured step."""
