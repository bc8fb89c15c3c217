"""What the user can mend, as against what we must."""


class UserError(ValueError):
    """A mistake in what the user gave. The message says where it is, and what to do."""


def is_users(error: BaseException) -> bool:
    """The system's refusals count too, such as a full disk. A library's own OSError has no errno."""
    return isinstance(error, UserError) or (isinstance(error, OSError) and error.errno is not None)
