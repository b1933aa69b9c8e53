"""Text for a terminal, where a control character from a user, a file or a tokenizer could rewrite the screen."""


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
