"""One training loop, with its phases as data."""
