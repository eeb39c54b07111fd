"""Long runs on a GPU that the test suite has no time for. See docs/contributing.md."""
