"""The one generation loop, for any number of requests at once."""
