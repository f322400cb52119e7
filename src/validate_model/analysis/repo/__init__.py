"""Work out a repo's task, weights, tokenizer and adapter layout from its files."""
