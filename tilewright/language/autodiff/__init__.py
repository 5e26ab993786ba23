"""`tw.vjp`: derivatives of the ops that a function has built."""
