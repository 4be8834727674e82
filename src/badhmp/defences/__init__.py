"""Defences. None of them sees an attack, its trigger or test data."""
