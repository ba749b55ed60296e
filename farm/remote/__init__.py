"""`--on`: a command that is done on another controller. The asking side uses only the standard library."""
