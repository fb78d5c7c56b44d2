"""Options: their declarations, sources and precedence, defaults, presets and the TOML file."""
