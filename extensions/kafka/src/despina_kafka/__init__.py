"""Inference on Kafka messages.

    broker -> Reader (a thread) -> Pipeline (the server's loop) -> engine -> Pipeline -> Writer -> broker

Messages cross from the thread to the loop in batches, and each then moves by callbacks, as an HTTP request does. A
`Partition` keeps its messages in order, and knows up to which offset the broker has acknowledged their answers. Only
that offset is ever committed.
"""
