"""`Analysis` and its views: the content of the explorer, without widgets."""
