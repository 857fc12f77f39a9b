"""Reading the data. Every choice arrives as a plain value in a dialect; nothing is guessed here."""
