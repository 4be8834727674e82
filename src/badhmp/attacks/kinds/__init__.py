"""One module for each attack, named after it, that defines `ATTACK`."""
