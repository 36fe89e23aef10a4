"""`despina.latency_target_ms`: chooses batch sizes and delays, and sheds load, to meet a latency target."""
