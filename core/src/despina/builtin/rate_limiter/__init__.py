"""Makes instances take turns at the resources that their configs name."""
