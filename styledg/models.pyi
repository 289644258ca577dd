# For type checkers, which do not follow __path__.
from models import *  # noqa: F403
