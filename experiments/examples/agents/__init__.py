"""One task for agents of three kinds: multiply two numbers with a tool."""
