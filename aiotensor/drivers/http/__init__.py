"""HTTP(S): the rules of ranges and versions once, over two ways of sending a request."""
