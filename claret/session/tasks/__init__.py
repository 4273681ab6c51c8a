"""The jobs that users bring: what a model's inputs, head, loss, metrics and answers are for each."""
