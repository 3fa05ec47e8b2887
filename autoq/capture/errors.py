"""The two ways in which a call does not run as a program."""


class NotCaptured(BaseException):
    """The message says why. It is raised through the user's code, which `except Exception` must not stop."""


class Miss(Exception):
    """This call is not of the kind that was captured."""
