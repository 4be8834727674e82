"""Tables, figures and pages, made from records and clips."""
