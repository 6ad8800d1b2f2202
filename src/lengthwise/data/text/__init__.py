"""Text: from files or a data set to documents, tokens and training windows."""
