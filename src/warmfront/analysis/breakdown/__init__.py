"""Where the bill went: by conversation, by kind of text, in time saved, and against cheaper ways to do the same."""
