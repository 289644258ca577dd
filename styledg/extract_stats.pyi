# For type checkers, which do not follow __path__.
from extract_stats import *  # noqa: F403
