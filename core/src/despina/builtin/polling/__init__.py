"""`--model-control-mode=poll` and `--reload`: loads, reloads and unloads models as their files change."""
