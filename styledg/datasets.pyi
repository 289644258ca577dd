# For type checkers, which do not follow __path__.
from datasets import *  # noqa: F403
