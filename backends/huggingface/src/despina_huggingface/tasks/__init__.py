"""For each task, how a request becomes rows for the model, and how their results become its answer."""
