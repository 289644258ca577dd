# For type checkers, which do not follow __path__.
from train import *  # noqa: F403
