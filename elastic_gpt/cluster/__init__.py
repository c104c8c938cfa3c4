"""Local nodes and the commands that launch or disturb them."""
