"""Stream a pass's rows into sums of a fixed size."""


class SumStore:
    def __init__(self, *arguments):
        raise NotImplementedError


def require_streamable(criterion):
    raise NotImplementedError("keep_rows=False is being written")
