"""What the server's processes use to talk to and watch over each other."""
