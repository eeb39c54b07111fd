"""Each module is one function from a form to the next. None imports another."""
