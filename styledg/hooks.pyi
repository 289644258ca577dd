# For type checkers, which do not follow __path__.
from hooks import *  # noqa: F403
