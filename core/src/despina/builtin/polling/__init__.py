"""`--model-control-mode=poll`: loads, reloads and unloads models as their files change."""
