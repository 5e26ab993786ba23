"""One module for each subcommand: a summary, `add_arguments(parser)` and `main(request)`."""
