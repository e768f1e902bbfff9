"""From a conversation, or a prompt and its answers, to text and the spans that carry loss."""
