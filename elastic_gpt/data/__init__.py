"""From text to token shards, and from shards to the windows that training reads."""
