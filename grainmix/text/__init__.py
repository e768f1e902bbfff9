"""Tokenizers, fields, chats and loss masks: from a stored record to its tokens."""
