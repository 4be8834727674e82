"""The package's version, in a module that every layer can import."""

__version__ = "0.6.0"
