"""Mixed traffic and injected faults against one real server, with every answer checked. See README.md."""
