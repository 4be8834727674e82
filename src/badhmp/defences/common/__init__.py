"""Code that several stages of defence share."""
