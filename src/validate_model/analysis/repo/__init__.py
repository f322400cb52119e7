"""What the files are: the task, the weights, the tokenizer and an adapter's layout."""
