"""Generated models, for trying buildprof with no GPU and no download."""
